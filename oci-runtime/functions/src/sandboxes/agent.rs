//! Calls on guest-init's agent. All that it sends is bounded, and none of it is trusted.

use std::marker::PhantomData;
use std::sync::Arc;

use anyhow::Context;
use futures_util::StreamExt;
use hyper::StatusCode;
use runxc_lifecycle::{CLONE_NAME, Sandbox};
use runxc_protocol::agent::{Call, Cause, Chunk, Entry, Event, FileAction};
use runxc_protocol::{Error, MAX_CHUNK, Message, Reply, Request, Task, decode, encode};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt, Chain, Join, join};
use tokio::net::UnixStream;
use tokio::net::unix::{OwnedReadHalf, OwnedWriteHalf};
use tokio_util::bytes::{Buf, BytesMut};
use tokio_util::codec::{Decoder, FramedRead};

use crate::http::{ApiError, ApiResult};
use crate::support::blocking;

pub struct Frames<M>(PhantomData<M>);

/// What is left of a connection after its first messages.
pub type Rest = Join<Chain<std::io::Cursor<BytesMut>, OwnedReadHalf>, OwnedWriteHalf>;

/// A connection whose guest sends `M`.
pub struct Exchange<M = Event> {
    incoming: FramedRead<OwnedReadHalf, Frames<M>>,
    outgoing: OwnedWriteHalf,
}

impl<M: Message> Decoder for Frames<M> {
    type Item = M;
    type Error = Error;

    fn decode(&mut self, bytes: &mut BytesMut) -> Result<Option<M>, Error> {
        let found = decode(bytes)?;
        bytes.advance(found.as_ref().map_or(0, |(_, len)| *len));
        Ok(found.map(|(message, _)| message))
    }
}

pub fn frames<M: Message, R: AsyncRead>(reader: R) -> FramedRead<R, Frames<M>> {
    FramedRead::new(reader, Frames(PhantomData))
}

fn lost() -> ApiError {
    ApiError::unavailable("the connection to the sandbox has ended")
}

pub fn unexpected() -> ApiError {
    ApiError::new(
        StatusCode::INTERNAL_SERVER_ERROR,
        "the sandbox broke the protocol",
    )
}

fn frame(message: &impl Message) -> ApiResult<Vec<u8>> {
    encode(message).map_err(ApiError::too_large)
}

impl<M: Message> Exchange<M> {
    async fn open(vm: &Arc<Sandbox>, first: &[u8]) -> ApiResult<Self> {
        let vm = vm.clone();
        let stream = blocking(move || vm.connect_to_guest())
            .await
            .map_err(|_| lost())?;
        let stream = stream
            .set_nonblocking(true)
            .and_then(|()| UnixStream::from_std(stream));
        let (reader, mut outgoing) = stream.context("cannot use a connection")?.into_split();
        outgoing.write_all(first).await.map_err(|_| lost())?;
        let incoming = frames(reader);
        Ok(Self { incoming, outgoing })
    }

    async fn receive(&mut self) -> ApiResult<M> {
        match self.incoming.next().await {
            Some(Ok(message)) => Ok(message),
            None | Some(Err(Error::Io(_))) => Err(lost()),
            Some(Err(_)) => Err(unexpected()),
        }
    }

    fn into_rest(self) -> Rest {
        let parts = self.incoming.into_parts();
        let early = std::io::Cursor::new(parts.read_buf);
        join(AsyncReadExt::chain(early, parts.io), self.outgoing)
    }
}

impl Exchange {
    pub async fn start(vm: &Arc<Sandbox>, call: &Call) -> ApiResult<Self> {
        let id = CLONE_NAME.into();
        Self::open(vm, &[frame(&Task::Agent { id })?, frame(call)?].concat()).await
    }

    /// `None` after the last event.
    pub async fn next(&mut self) -> ApiResult<Option<Event>> {
        match self.receive().await? {
            Event::Done => Ok(None),
            Event::Failed(cause, failure) => Err(ApiError::new(status_of(cause), failure)),
            event => Ok(Some(event)),
        }
    }

    /// For a call that has no events. The connection may go on to carry something else.
    pub async fn finish(mut self) -> ApiResult<Rest> {
        self.next()
            .await?
            .map_or(Ok(self.into_rest()), |_| Err(unexpected()))
    }

    pub async fn entry(&mut self) -> ApiResult<Entry> {
        match self.next().await? {
            Some(Event::Entry(entry)) => Ok(*entry),
            _ => Err(unexpected()),
        }
    }

    /// For [`FileAction::Write`]. The guest says nothing before the end, unless it fails.
    pub async fn write(&mut self, bytes: &[u8]) -> ApiResult<()> {
        for chunk in bytes.chunks(MAX_CHUNK) {
            self.send(chunk).await?;
        }
        Ok(())
    }

    pub async fn end_write(mut self) -> ApiResult<Entry> {
        self.send(&[]).await?;
        self.entry().await
    }

    async fn send(&mut self, chunk: &[u8]) -> ApiResult<()> {
        let frame = frame(&Chunk(chunk.to_vec().into()))?;
        self.outgoing.write_all(&frame).await.map_err(|_| lost())
    }
}

pub async fn perform(vm: &Arc<Sandbox>, call: &Call) -> ApiResult<Rest> {
    Exchange::start(vm, call).await?.finish().await
}

pub fn on_file(user: Option<String>, path: &str, action: FileAction) -> Call {
    let path = path.into();
    Call::File { user, path, action }
}

/// `None` if nothing listens on that port.
pub async fn dial(vm: &Arc<Sandbox>, port: u16) -> ApiResult<Option<Rest>> {
    let mut exchange = Exchange::<Reply>::open(vm, &frame(&Request::Dial { port })?).await?;
    let is_open = exchange.receive().await? == Reply::Done;
    Ok(is_open.then(|| exchange.into_rest()))
}

fn status_of(cause: Cause) -> StatusCode {
    match cause {
        Cause::NotFound => StatusCode::NOT_FOUND,
        Cause::Exists => StatusCode::CONFLICT,
        Cause::Invalid => StatusCode::BAD_REQUEST,
        Cause::Denied => StatusCode::FORBIDDEN,
        Cause::NoSpace => StatusCode::INSUFFICIENT_STORAGE,
        Cause::TooMany => StatusCode::TOO_MANY_REQUESTS,
        Cause::Other => StatusCode::INTERNAL_SERVER_ERROR,
    }
}

#[test]
fn fuzz_agent_events() {
    let (stream, data) = (1, vec![7; 40].into());
    let valid = [
        Event::Output { stream, data },
        Event::Started { pid: 9 },
        Event::Done,
    ];
    let valid = valid.map(|event| encode(&event).unwrap()).concat();
    runxc_fuzz::run(3000, |rng| {
        let mut changed = valid.clone();
        runxc_fuzz::mutate(rng, &mut changed);
        let mut bytes = BytesMut::from(&changed[..]);
        let mut left = bytes.len();
        while let Ok(Some(_)) = Frames::<Event>(PhantomData).decode(&mut bytes) {
            assert!(bytes.len() < std::mem::replace(&mut left, bytes.len()));
        }
    });
}
