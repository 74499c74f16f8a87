// Puts UDP datagrams straight on the network device, from 10.0.0.2 and from others, to port 7000
// of 10.0.0.1. Each holds a word that says what it is.
#include <arpa/inet.h>
#include <linux/if_ether.h>
#include <linux/ip.h>
#include <linux/udp.h>
#include <linux/virtio_net.h>

#include "machine.h"

struct __attribute__((packed)) packet {
	struct virtio_net_hdr_v1 offload;
	struct ethhdr ethernet;
	struct iphdr ip;
	struct udphdr udp;
	char word[8];
};

static volatile struct queue *queue;
static struct packet *packet;

static void prepare(const char *word, const char *source)
{
	volatile uint8_t *mac = (volatile uint8_t *)queue->registers + 0x100;
	uint16_t words[sizeof(struct iphdr) / 2];
	uint32_t sum = 0;

	*packet = (struct packet){
		.ethernet = {.h_dest = "\xff\xff\xff\xff\xff\xff", .h_proto = htons(ETH_P_IP)},
		.ip = {.version = 4, .ihl = 5, .tot_len = htons(36), .ttl = 1, .protocol = IPPROTO_UDP},
		.udp = {.source = htons(7000), .dest = htons(7000), .len = htons(16)},
	};
	packet->ip.saddr = inet_addr(source);
	packet->ip.daddr = inet_addr("10.0.0.1");
	for (int i = 0; i < ETH_ALEN; i++)
		packet->ethernet.h_source[i] = mac[i];
	memcpy(packet->word, word, strlen(word));
	memcpy(words, (char *)packet + __builtin_offsetof(struct packet, ip), sizeof(words));
	for (size_t i = 0; i < sizeof(words) / 2; i++)
		sum += words[i];
	packet->ip.check = ~(sum % 0xffff);
}

static void transmit(void)
{
	submit(queue, physical(packet), sizeof(*packet), 0);
}

int main(void)
{
	packet = new_page();
	queue = seize(FIRST_NIC);

	prepare("first", "10.0.0.2");
	transmit();

	prepare("ip", "10.0.0.3");
	transmit();

	prepare("mac", "10.0.0.2");
	packet->ethernet.h_source[5] ^= 1;
	transmit();

	prepare("last", "10.0.0.2");
	transmit();

	wait_for_end_of_input();
	return 0;
}
