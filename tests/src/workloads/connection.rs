//! A client's line to a server: a socket, or the pipes of the server's own client program.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::process::{Child, Command};

use crate::{Network, TIME_LIMIT};

pub struct Connection {
    reader: BufReader<Box<dyn Read + Send>>,
    writer: Box<dyn Write + Send>,
    program: Option<Child>,
}

impl Connection {
    pub fn tcp(network: &Network, port: u16) -> io::Result<Self> {
        Self::over(network.as_client(|| TcpStream::connect((Network::SERVER, port)))?)
    }

    pub fn over(stream: TcpStream) -> io::Result<Self> {
        stream.set_nodelay(true)?;
        stream.set_read_timeout(Some(TIME_LIMIT))?;
        Ok(Self {
            reader: BufReader::new(Box::new(stream.try_clone()?)),
            writer: Box::new(stream),
            program: None,
        })
    }

    /// Talks to the stdio of `client`. Its complaints arrive in place of answers.
    pub fn through(client: &mut Command) -> io::Result<Self> {
        let (ours, theirs) = UnixStream::pair()?;
        ours.set_read_timeout(Some(TIME_LIMIT))?;
        let end = || theirs.try_clone().map(OwnedFd::from);
        let program = client.stdin(end()?).stdout(end()?).stderr(end()?).spawn()?;
        Ok(Self {
            reader: BufReader::new(Box::new(ours.try_clone()?)),
            writer: Box::new(ours),
            program: Some(program),
        })
    }

    pub fn send(&mut self, text: &str) -> io::Result<()> {
        self.writer.write_all(text.as_bytes()).map_err(|error| {
            // A program that has ended may have said why.
            let last_words = self.line().unwrap_or_default();
            let status = self.program.as_mut().and_then(|it| it.try_wait().ok()?);
            let status = status.map_or(String::new(), |status| format!(" ({status})"));
            io::Error::new(error.kind(), format!("{error}{status}: {last_words}"))
        })
    }

    /// The next line, without its ending.
    pub fn line(&mut self) -> io::Result<String> {
        let mut line = String::new();
        if self.reader.read_line(&mut line)? == 0 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        Ok(line.trim_end().to_owned())
    }

    pub fn text(&mut self, length: usize) -> io::Result<String> {
        let mut bytes = vec![0; length];
        self.reader.read_exact(&mut bytes)?;
        String::from_utf8(bytes).map_err(io::Error::other)
    }

    /// Sends `request`, and fails unless exactly these lines come back.
    pub fn ask(&mut self, request: &str, answer: &[&str]) -> io::Result<()> {
        self.send(request)?;
        answer
            .iter()
            .try_for_each(|expected| check(&self.line()?, expected))
    }
}

pub fn check(found: &str, expected: &str) -> io::Result<()> {
    if found == expected {
        return Ok(());
    }
    let (found_length, expected_length) = (found.len(), expected.len());
    Err(io::Error::other(format!(
        "got {found_length} bytes, \"{found:.200}\"; expected {expected_length}, \"{expected:.200}\""
    )))
}

impl Drop for Connection {
    fn drop(&mut self) {
        if let Some(program) = &mut self.program {
            let _ = program.kill();
            let _ = program.wait();
        }
    }
}
