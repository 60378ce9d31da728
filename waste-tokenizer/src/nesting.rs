//! Guards for work that recurses as deep as its input.

use std::sync::Mutex;
use std::thread;

use serde_json::Value;

use crate::stack::{has_large_stack, spawn_with_large_stack};

/// The most levels of arrays and objects in JSON, as in `serde_json`'s parser.
pub(crate) const MAX_DEPTH: usize = 128;
/// Any thread's stack has room for this many levels.
pub(crate) const SHALLOW_DEPTH: usize = 12;

/// Whether `value` has more than `levels` of arrays and objects. It does not recurse.
pub(crate) fn is_deeper(value: &Value, levels: usize) -> bool {
    let mut open: Vec<Box<dyn Iterator<Item = &Value>>> = vec![Box::new([value].into_iter())];
    while let Some(innermost) = open.last_mut() {
        match innermost.next() {
            Some(Value::Array(items)) => open.push(Box::new(items.iter())),
            Some(Value::Object(members)) => open.push(Box::new(members.values())),
            Some(_) => {}
            None => drop(open.pop()),
        }
        if open.len() > levels + 1 {
            return true;
        }
    }
    false
}

/// Runs `work`, on a thread with a large stack if it `is_deep`, since the caller's may be small.
///
/// If the system refuses a thread, it runs on the caller's. The limits on nesting are such that
/// the stack of an ordinary thread is enough.
pub(crate) fn with_stack<T: Send>(is_deep: bool, work: impl FnOnce() -> T + Send) -> T {
    if !is_deep || has_large_stack() {
        return work();
    }
    let work = Mutex::new(Some(work));
    let run = || {
        let work = work.lock().ok().and_then(|mut work| work.take());
        work.expect("only one thread runs the work")()
    };
    thread::scope(|scope| match spawn_with_large_stack(scope, "nesting", run) {
        Ok(thread) => thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)),
        Err(_) => run(),
    })
}
