//! A client that speaks X-LibOS's protocol, for the tests beside it.

mod fuzz;
mod glances;
mod lock_port;
mod mappings;
mod queue;
mod request_port;
mod unlocks;
mod versions;
mod watches;

use vm_memory::{Bytes, GuestAddress};

use self::request_port::{BUFFER, Vcpu};
use super::*;
use crate::virtio::fs::coherence::page;
use crate::virtio::fs::xlibos::wire::{self, Request, ask, is, op};

/// No ring or buffer of the driver is there.
const PAGE: u64 = 24 << 20;
const RING: u64 = PAGE + 4096;
const RING_SIZE: u64 = 256 << 10;
const OWN: u64 = 1 << 61;

struct Guest {
    client: Client,
    head: u64,
    vcpu: Vcpu,
}

fn request(op: u32, node: u64) -> Request {
    Request {
        op,
        node,
        group: u32::MAX,
        ..Request::default()
    }
}

fn hello() -> Request {
    Request {
        flags: wire::VERSION,
        offset: PAGE,
        other: RING,
        size: RING_SIZE,
        ..request(op::HELLO, 0)
    }
}

fn encode(mut request: Request, parts: &[u8]) -> Vec<u8> {
    request.len = (wire::REQUEST_LEN + parts.len()) as u32;
    [request.as_slice(), parts].concat()
}

fn name(name: &str) -> Vec<u8> {
    [name.as_bytes(), &[0]].concat()
}

impl Guest {
    fn new(dir: &TempDir) -> Self {
        let client = Client::unmounted(dir.path(), File::open("/proc/self/fd").unwrap());
        Self::mounted(client)
    }

    fn mounted(client: Client) -> Self {
        let (head, vcpu) = (0, Vcpu::start());
        let mut guest = Self { client, head, vcpu };
        guest.mount();
        guest
    }

    fn mount(&mut self) {
        self.client.driver.start(0);
        self.head = 0;
        self.client.driver.poke(PAGE, [0, 0, BUFFER]);
        self.call(hello(), &[]).unwrap();
        self.getattr(ROOT).unwrap();
    }

    fn path(&self, name: &str) -> PathBuf {
        self.client.share.join(name)
    }

    fn call(&mut self, request: Request, parts: &[u8]) -> Reply<wire::Reply> {
        let room = [size_of::<wire::Reply>()];
        let reply: wire::Reply = parse(
            &self
                .client
                .exchange(&encode(request, parts), &room)
                .unwrap(),
        );
        (reply.error == 0)
            .then_some(reply)
            .ok_or(reply.error as i32)
    }

    fn lookup(&mut self, dir: u64, text: &str) -> wire::Attr {
        self.call(request(op::LOOKUP, dir), &name(text))
            .unwrap()
            .attr
    }

    fn getattr(&mut self, node: u64) -> Reply<wire::Attr> {
        self.call(request(op::GETATTR, node), &[])
            .map(|reply| reply.attr)
    }

    /// It neither kicks nor wraps round.
    fn queue_raw(&mut self, record: &[u8]) {
        let (driver, at) = (&self.client.driver, RING + self.head % RING_SIZE);
        driver.memory.write_slice(record, GuestAddress(at)).unwrap();
        self.head += record.len().next_multiple_of(wire::REQUEST_LEN) as u64;
        driver.poke(PAGE + page::HEAD, self.head);
    }

    fn queue(&mut self, request: Request, parts: &[u8]) {
        self.queue_raw(&encode(request, parts));
    }

    fn queue_file(&mut self, node: u64, text: &str) {
        let make = Request {
            other: node,
            mode: libc::S_IFREG | 0o644,
            ..request(op::MAKE, ROOT)
        };
        self.queue(make, &name(text));
    }

    fn queue_write(&mut self, node: u64, offset: u64, data: &[u8]) {
        let write = request(op::WRITE, node);
        self.queue(Request { offset, ..write }, data);
    }

    fn wait(&mut self) {
        self.call(request(op::NOTHING, 0), &[]).unwrap();
    }

    /// The clock at the node's last change, once any later reply has come.
    fn changed(&mut self, node: u64) -> u64 {
        self.wait();
        self.client.driver.peek(PAGE + page::slot(node))
    }

    fn coherence(&self) -> Arc<Coherence> {
        (self.client.driver.transport).with(|fs: &mut Fs| fs.coherence.clone())
    }
}
