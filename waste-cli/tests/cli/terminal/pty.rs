//! Runs the binary in a pseudo-terminal, and waits for what it prints.

use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::OpenOptionsExt;
use std::process::{Child, Command};

use nix::fcntl::OFlag;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::pty::{PtyMaster, grantpt, posix_openpt, ptsname_r, unlockpt};

/// The editor asks for bracketed paste once it has taken over the keyboard.
const READY: &str = "\x1b[?2004h";
/// A test that would wait for ever fails after this long a silence.
const PATIENCE_MS: i32 = 120_000;

pub struct Pty {
    master: PtyMaster,
    child: Child,
    unread: Vec<u8>,
}

impl Pty {
    /// Starts `waste` with this as its controlling terminal, so that Ctrl-C sends it a signal.
    pub fn start(waste: &Command) -> Self {
        let master = posix_openpt(OFlag::O_RDWR | OFlag::O_NOCTTY | OFlag::O_CLOEXEC).unwrap();
        grantpt(&master).and_then(|()| unlockpt(&master)).unwrap();
        let slave = || {
            let mut options = File::options();
            options.read(true).write(true).custom_flags(OFlag::O_NOCTTY.bits());
            options.open(ptsname_r(&master).unwrap()).unwrap()
        };
        let mut command = Command::new("setsid");
        command.arg("--ctty").arg(waste.get_program()).args(waste.get_args());
        command.env_clear().env("TERM", "xterm").current_dir(waste.get_current_dir().unwrap());
        command.envs(waste.get_envs().filter_map(|(name, value)| Some((name, value?))));
        let child = command.stdin(slave()).stdout(slave()).stderr(slave()).spawn();
        Self { child: child.expect("`setsid` comes with util-linux"), master, unread: Vec::new() }
    }

    /// Starts a chat, and waits for its prompt.
    pub fn chat(waste: &Command) -> Self {
        let mut pty = Self::start(waste);
        pty.until(READY);
        pty
    }

    pub fn press(&mut self, keys: &str) {
        self.master.write_all(keys.as_bytes()).unwrap();
    }

    /// Presses `keys`, and returns what is printed until the next prompt.
    pub fn answer(&mut self, keys: &str) -> String {
        self.press(keys);
        self.until(READY)
    }

    /// Like [`answer`](Self::answer), with Enter after the keys.
    pub fn enter(&mut self, keys: &str) -> String {
        self.answer(&format!("{keys}\r"))
    }

    /// Enters a line, and asserts that the output has the `expected` text.
    #[track_caller]
    pub fn expect(&mut self, keys: &str, expected: &str) {
        let output = self.enter(keys);
        assert!(output.contains(expected), "{expected:?} is not in {output:?}");
    }

    /// Returns the output up to the next `text`.
    #[track_caller]
    pub fn until(&mut self, text: &str) -> String {
        loop {
            if let Some(at) = self.unread.windows(text.len()).position(|own| own == text.as_bytes())
            {
                let output = as_text(&self.unread[..at]);
                self.unread.drain(..at + text.len());
                return output;
            }
            assert!(self.read(), "it ended without {text:?}: {:?}", as_text(&self.unread));
        }
    }

    /// Waits for a successful end, and returns the rest of the output.
    #[track_caller]
    pub fn finish(mut self) -> String {
        while self.read() {}
        assert!(self.child.wait().unwrap().success(), "{}", as_text(&self.unread));
        as_text(&self.unread)
    }

    /// Leaves a chat with Ctrl-D.
    pub fn leave(mut self) {
        self.press("\x04");
        self.finish();
    }

    /// Returns false once the program has closed the terminal.
    #[track_caller]
    fn read(&mut self) -> bool {
        let patience = PollTimeout::try_from(PATIENCE_MS).unwrap();
        let ready = poll(&mut [PollFd::new(self.master.as_fd(), PollFlags::POLLIN)], patience);
        assert_ne!(ready, Ok(0), "nothing follows {:?}", as_text(&self.unread));
        let mut block = [0; 4096];
        let len = self.master.read(&mut block).unwrap_or(0);
        self.unread.extend(&block[..len]);
        len > 0
    }
}

impl Drop for Pty {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

fn as_text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).replace("\r\n", "\n")
}
