//! What the web page needs of the server: its files, the replies that go on without it, and views of the
//! model and the engine. `http/page.rs` has the routes, and the page's source is in the crate's `page/`.

mod engine;
mod files;
mod info;
mod replies;

pub(crate) use self::engine::engine_snapshot;
pub(crate) use self::files::{INDEX, PageFile};
pub(crate) use self::info::info;
pub(crate) use self::replies::{Follower, KeptReplies, Recorder, ReplyId, Update, read_request};
