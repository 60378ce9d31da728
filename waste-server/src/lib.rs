//! An HTTP server for one WASTE model, in OpenAI's, Anthropic's and Ollama's protocols.
//!
//! A browser gets a page at `/` to chat in.
//!
//! One thread handles HTTP, a few prepare requests, one schedules forward passes, and a few write
//! checkpoints. Requests share passes, and start from the longest prefix that has been computed before.
//!
//! A [`batch`] answers a file of the same requests, with no socket.
//!
//! ```no_run
//! use waste_model::Options;
//! use waste_server::{Server, Settings};
//!
//! let listener = std::net::TcpListener::bind("127.0.0.1:8000")?;
//! let settings = Settings::default().state_dir("checkpoints");
//! let server = Server::open("granite.waste", &Options::default(), settings, &mut ())?;
//! server.run(listener, || false)?;
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

// A request comes in through `http`, and a module in `protocols` turns it into the types of `api`.
// `prepare` makes tokens of it, and `scheduler` generates its replies. Their events go back through
// the same protocol, and `replay` keeps their tokens for the prompts that follow.
mod api;
pub mod batch;
mod http;
mod memory;
mod metrics;
mod prepare;
mod protocols;
mod replay;
mod scheduler;
mod server;
mod settings;
mod shared;
mod turns;
mod web;

pub use server::{Error, Server};
pub use settings::Settings;
