//! HTTP for all protocols: connections, access, bodies, limits and keep-alives.

mod app;
mod body;
mod generate;
mod guard;
mod origin;
mod page;
mod repair;
mod respond;
mod routes;
mod workers;

use std::io;
use std::sync::Arc;
use std::time::Duration;

use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::server::graceful::GracefulShutdown;
use hyper_util::service::TowerToHyperService;
use tokio::net::TcpListener;
use tokio::sync::Semaphore;
use tokio::time::{interval, sleep, timeout};

pub(crate) use self::app::App;
pub(crate) use self::body::{count_values, parse as parse_body};
pub(crate) use self::generate::response_too_large;
pub(crate) use self::respond::status;
pub(crate) use self::workers::WorkerPools;
use crate::protocols::Protocol;

/// How long a connection may be idle, or take to send its headers.
const IDLE_TIMEOUT: Duration = Duration::from_secs(30);
const MAX_HEADER_BYTES: usize = 32 << 10;
/// How often the server looks whether it should stop.
pub(crate) const POLL_INTERVAL: Duration = Duration::from_millis(50);
/// How long a shutdown waits for clients to take their last bytes.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(5);

/// Accepts connections until `is_over`. It then calls `stop_work`, and lets the open ones end.
pub(crate) async fn serve(
    app: App,
    protocols: Vec<Protocol>,
    listener: std::net::TcpListener,
    is_over: impl Fn() -> bool,
    stop_work: impl AsyncFnOnce(),
) -> io::Result<()> {
    listener.set_nonblocking(true)?;
    let listener = TcpListener::from_std(listener)?;
    let free_connections = Arc::new(Semaphore::new(app.shared.limits.connections));
    let app = Arc::new(app);
    let service = TowerToHyperService::new(routes::router(&app, protocols));
    let (connections, mut clock) = (GracefulShutdown::new(), interval(POLL_INTERVAL));
    let mut builder = http1::Builder::new();
    builder
        .timer(TokioTimer::new())
        .header_read_timeout(IDLE_TIMEOUT)
        .max_buf_size(MAX_HEADER_BYTES);

    while !is_over() {
        let accept =
            async { (free_connections.clone().acquire_owned().await, listener.accept().await) };
        let (permit, accepted) = tokio::select! {
            accepted = accept => accepted,
            _ = clock.tick() => continue,
        };
        // The client has gone already, or file descriptors have run out for now.
        let Ok((stream, _)) = accepted else {
            sleep(POLL_INTERVAL).await;
            continue;
        };
        // If this fails, tokens are merely sent a little later.
        let _ = stream.set_nodelay(true);
        let connection = builder.serve_connection(TokioIo::new(stream), service.clone());
        let connection = connections.watch(connection);
        tokio::spawn(async move { drop((connection.await, permit)) });
    }
    drop(listener);
    stop_work().await;
    let _ = timeout(SHUTDOWN_TIMEOUT, app.page_replies.all_ended()).await;
    let _ = timeout(SHUTDOWN_TIMEOUT, connections.shutdown()).await;
    Ok(())
}
