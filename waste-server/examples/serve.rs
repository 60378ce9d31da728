//! Serves a container on a free port of this machine, until the process is ended.

use waste_model::Options;
use waste_server::{Server, Settings};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let dir = std::env::args_os().nth(1).ok_or("usage: serve CONTAINER")?;
    let listener = std::net::TcpListener::bind("127.0.0.1:0")?;
    let server = Server::open(dir, &Options::default(), Settings::default(), &mut ())?;
    println!("http://{}/v1", listener.local_addr()?);
    Ok(server.run(listener, || false)?)
}
