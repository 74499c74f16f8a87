/* Counts signals, each of which must show an address of the program's, and never a stub's. */

static volatile int signals;

HANDLER(check_address)
{
	extern char __executable_start[], etext[];
	char *ip = (char *)REGISTER(RIP);

	CHECK(ip >= __executable_start && ip < etext);
	signals++;
}
