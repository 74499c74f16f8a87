//! As much of an HTTP/1.1 client as the workloads need.

use std::io;

use super::connection::{Connection, check};

pub fn get(connection: &mut Connection, path: &str) -> io::Result<String> {
    connection.send(&format!("GET {path} HTTP/1.1\r\nHost: test\r\n\r\n"))?;
    response(connection)
}

pub fn post(connection: &mut Connection, path: &str, body: &str) -> io::Result<String> {
    let length = body.len();
    connection.send(&format!(
        "POST {path} HTTP/1.1\r\nHost: test\r\nContent-Length: {length}\r\n\r\n{body}"
    ))?;
    response(connection)
}

fn response(connection: &mut Connection) -> io::Result<String> {
    check(&connection.line()?, "HTTP/1.1 200 OK")?;
    let mut length = None;
    for_each_header(connection, |header| {
        if let Some(value) = header.to_lowercase().strip_prefix("content-length:") {
            length = value.trim().parse().ok();
        }
    })?;
    match length {
        Some(length) => connection.text(length),
        None => chunks(connection),
    }
}

fn for_each_header(connection: &mut Connection, mut visit: impl FnMut(&str)) -> io::Result<()> {
    loop {
        match connection.line()?.as_str() {
            "" => return Ok(()),
            header => visit(header),
        }
    }
}

fn chunks(connection: &mut Connection) -> io::Result<String> {
    let mut body = String::new();
    loop {
        let length = usize::from_str_radix(&connection.line()?, 16).map_err(io::Error::other)?;
        body += &connection.text(length)?;
        // An empty line follows each chunk. After the last, trailers may come first.
        for_each_header(connection, |_| {})?;
        if length == 0 {
            return Ok(body);
        }
    }
}
