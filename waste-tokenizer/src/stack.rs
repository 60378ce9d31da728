//! Threads whose stacks have room for the deepest input that the limits allow.

use std::cell::Cell;
use std::io;
use std::thread::{Builder, Scope, ScopedJoinHandle};

/// Only the part of a stack that is used takes RAM. The rest is a margin for unoptimised builds.
const STACK_BYTES: usize = 128 << 20;

thread_local! {
    static IS_LARGE: Cell<bool> = const { Cell::new(false) };
}

/// Starts a thread whose stack is large enough to render any template and compile any grammar.
///
/// On any other thread each such call starts a thread of its own. A long-running program should
/// avoid that: glibc gives those threads its arenas in turn, and each arena keeps what was freed in it.
pub fn spawn_with_large_stack<'scope, T: Send + 'scope>(
    scope: &'scope Scope<'scope, '_>,
    name: &str,
    work: impl FnOnce() -> T + Send + 'scope,
) -> io::Result<ScopedJoinHandle<'scope, T>> {
    Builder::new().name(name.into()).stack_size(STACK_BYTES).spawn_scoped(scope, || {
        IS_LARGE.set(true);
        work()
    })
}

/// Whether [`spawn_with_large_stack`] started the current thread.
pub fn has_large_stack() -> bool {
    IS_LARGE.get()
}
