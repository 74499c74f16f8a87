//! Starts a server in a container, and loads it from a network of its own.

use std::time::{Duration, Instant};
use std::{io, thread};

use super::connection::Connection;
use crate::support::back_off;
use crate::{Container, Network, Running, TIME_LIMIT};

/// A database first fills its directory, which takes the testbed minutes.
const START_LIMIT: Duration = TIME_LIMIT.saturating_mul(4);

/// How to run a server, and how to use it.
pub struct Service {
    pub name: &'static str,
    /// What makes its system calls.
    pub system_interface: &'static str,
    pub port: u16,
    pub(super) set_up: fn(Container) -> Container,
    pub(super) connect: fn(&Network, u16) -> io::Result<Connection>,
    /// Does one unit of work and checks the answer. No two calls get the same number.
    pub(super) request: fn(&mut Connection, u64) -> io::Result<()>,
    /// Checks the server's state after so many requests, numbered from 0.
    pub(super) audit: Option<fn(&mut Connection, u64) -> io::Result<()>>,
}

/// A running server. The fields are dropped in this order.
pub struct Server {
    process: Running,
    pub container: Container,
    pub network: Network,
    service: &'static Service,
    requests: u64,
}

/// Connections that stay open from one load to the next.
pub struct Clients(Vec<Connection>);

impl Service {
    /// Gives a `Container::system()` the server's files and its command.
    pub fn install(&self, container: Container) -> Container {
        (self.set_up)(container)
    }

    /// Returns once the server has answered a request. `container` is a `Container::system()`.
    #[track_caller]
    pub fn start(&'static self, container: Container) -> Server {
        let network = Network::create();
        let container = self
            .install(container)
            .namespace("network", network.server_namespace());
        let mut server = Server {
            process: container.spawn(),
            container,
            network,
            service: self,
            requests: 1,
        };
        let start = Instant::now();
        loop {
            let connection = (self.connect)(&server.network, self.port);
            match connection.and_then(|mut connection| (self.request)(&mut connection, 0)) {
                Ok(()) => return server,
                Err(error) if server.process.has_ended() || start.elapsed() > START_LIMIT => {
                    server.fail(&error)
                }
                Err(_) => back_off(start),
            }
        }
    }
}

impl Server {
    #[track_caller]
    pub fn connect(&self, count: usize) -> Clients {
        let connect = |_| self.expect((self.service.connect)(&self.network, self.service.port));
        Clients((0..count).map(connect).collect())
    }

    /// Makes `each` requests on every connection, all connections at once.
    #[track_caller]
    pub fn load(&mut self, clients: &mut Clients, each: u64) {
        let request = self.service.request;
        let results: Vec<_> = thread::scope(|scope| {
            let start = |connection| {
                let mut numbers = self.requests..self.requests + each;
                self.requests += each;
                scope.spawn(move || {
                    let connection: &mut Connection = connection;
                    numbers.try_for_each(|number| request(connection, number))
                })
            };
            let threads: Vec<_> = clients.0.iter_mut().map(start).collect();
            threads.into_iter().map(|t| t.join().unwrap()).collect()
        });
        self.expect(results.into_iter().collect::<io::Result<()>>());
    }

    /// How long each of so many requests takes on the first connection, with the others silent.
    #[track_caller]
    pub fn time(&mut self, clients: &mut Clients, count: u64) -> Vec<Duration> {
        let numbers = self.requests..self.requests + count;
        self.requests += count;
        let time = |number| {
            let start = Instant::now();
            (self.service.request)(&mut clients.0[0], number).map(|()| start.elapsed())
        };
        self.expect(numbers.map(time).collect())
    }

    /// Checks that the server holds what all the requests so far left there.
    #[track_caller]
    pub fn audit(&self, clients: &mut Clients) {
        if let Some(audit) = self.service.audit {
            self.expect(audit(&mut clients.0[0], self.requests));
        }
    }

    /// Asks the server to stop, and checks that it does so in good order.
    #[track_caller]
    pub fn stop(mut self) {
        self.container.kill("TERM");
        let output = self.process.wait();
        assert!(matches!(output.status, 0 | 143), "{output}");
    }

    #[track_caller]
    fn expect<T>(&self, result: io::Result<T>) -> T {
        match result {
            Ok(value) => value,
            Err(error) => self.fail(&error),
        }
    }

    #[track_caller]
    fn fail(&self, error: &io::Error) -> ! {
        let (stdout, stderr) = (self.process.stdout(), self.process.stderr());
        panic!("{}: {error}\n{stdout}{stderr}", self.service.name);
    }
}
