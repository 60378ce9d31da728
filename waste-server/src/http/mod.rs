//! Connections, and the way from a socket to a route.

mod body;
mod checkers;
mod guard;
mod routes;

use std::io;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant, UNIX_EPOCH};

use axum::http::header;
use axum::response::{IntoResponse, Response};
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::server::graceful::GracefulShutdown;
use hyper_util::service::TowerToHyperService;
use tokio::net::TcpListener;
use tokio::sync::Semaphore;
use tokio::time::{interval, sleep, timeout};

pub(crate) use self::checkers::Checkers;
use crate::scheduler::Submission;
use crate::shared::Shared;

/// How long a connection may be idle or take over its headers.
const IDLE: Duration = Duration::from_secs(30);
const HEADER_BYTES: usize = 32 << 10;
pub(crate) const POLL: Duration = Duration::from_millis(50);
/// How long a shutdown waits for clients to take their last bytes.
const FAREWELL: Duration = Duration::from_secs(5);

/// The way to the scheduler. `None` only wakes it.
pub(crate) type Orders = mpsc::Sender<Option<Submission>>;

pub(crate) struct App {
    shared: Arc<Shared>,
    orders: Orders,
    checkers: Checkers,
    /// A permit for each byte of the bodies that have not been checked yet.
    reading: Arc<Semaphore>,
    /// One for each place in the queue.
    places: Arc<Semaphore>,
    /// One for each KiB that large replies may come to hold.
    replying: Arc<Semaphore>,
    started: Instant,
    created: u64,
}

impl App {
    pub fn new(shared: Arc<Shared>, orders: Orders, checkers: Checkers) -> Self {
        let permits =
            [shared.intake.reading_bytes(), shared.intake.places, shared.intake.reply_bytes >> 10];
        let [reading, places, replying] = permits.map(|count| Semaphore::new(count).into());
        Self {
            shared,
            orders,
            checkers,
            reading,
            places,
            replying,
            started: Instant::now(),
            created: now(),
        }
    }
}

pub(crate) fn now() -> u64 {
    UNIX_EPOCH.elapsed().map_or(0, |time| time.as_secs())
}

pub(crate) fn json_response(json: impl ToString) -> Response {
    ([(header::CONTENT_TYPE, "application/json")], json.to_string()).into_response()
}

/// Accepts connections until `is_over`. It then calls `stop_work`, and lets them end.
pub(crate) async fn serve(
    app: App,
    listener: std::net::TcpListener,
    is_over: impl Fn() -> bool,
    stop_work: impl AsyncFnOnce(),
) -> io::Result<()> {
    listener.set_nonblocking(true)?;
    let listener = TcpListener::from_std(listener)?;
    let room = Arc::new(Semaphore::new(app.shared.intake.connections));
    let service = TowerToHyperService::new(routes::router(app.into()));
    let (connections, mut clock) = (GracefulShutdown::new(), interval(POLL));
    let mut builder = http1::Builder::new();
    builder.timer(TokioTimer::new()).header_read_timeout(IDLE).max_buf_size(HEADER_BYTES);

    while !is_over() {
        let accept = async { (room.clone().acquire_owned().await, listener.accept().await) };
        let (place, accepted) = tokio::select! {
            accepted = accept => accepted,
            _ = clock.tick() => continue,
        };
        // The client has gone already, or file descriptors have run out for now.
        let Ok((stream, _)) = accepted else {
            sleep(POLL).await;
            continue;
        };
        // Without it, tokens are merely sent a little later.
        let _ = stream.set_nodelay(true);
        let connection = builder.serve_connection(TokioIo::new(stream), service.clone());
        let connection = connections.watch(connection);
        tokio::spawn(async move { drop((connection.await, place)) });
    }
    drop(listener);
    stop_work().await;
    let _ = timeout(FAREWELL, connections.shutdown()).await;
    Ok(())
}
