//! Reads the names of files as people type them, and as terminals write them when a file is dragged in.
//! No shell has seen them.

use std::path::{Path, PathBuf};

use percent_encoding::percent_decode_str;

use crate::environment;

const QUOTES: [char; 2] = ['"', '\''];

/// The file that `typed` names, which need not exist. One that has this very name comes first.
pub fn one(typed: &str) -> PathBuf {
    let literal = Path::new(without_quotes(typed));
    if exists(literal) { literal.into() } else { Syntax::here().path(typed) }
}

/// Like [`one`], but also takes several existing files, as they come when they are dragged together.
pub fn several(typed: &str) -> Vec<PathBuf> {
    let (whole, syntax) = (one(typed), Syntax::here());
    let words = syntax.words(typed, true).filter(|words| words.len() > 1 && !exists(&whole));
    let paths = words.map(|words| Vec::from_iter(words.iter().map(|word| syntax.expand(word))));
    paths.filter(|paths| paths.iter().all(|path| exists(path))).unwrap_or_else(|| vec![whole])
}

/// Where the last name in the unfinished path `typed` starts, and for each file that it may become, its
/// name and the text to put there.
pub fn complete(typed: &str) -> (usize, Vec<(String, String)>) {
    const MAX_ENTRIES: usize = 10_000;

    let syntax = Syntax::here();
    let quote = typed.chars().next().filter(|first| QUOTES.contains(first));
    let opened = usize::from(quote.is_some());
    let start = typed.rfind(std::path::is_separator).map_or(opened, |at| at + 1);
    let is_plain = quote.is_some() || syntax.is_windows;
    let read = |text: &str| if is_plain { text.into() } else { syntax.word(text) };
    let (folder, prefix) = (syntax.expand(&read(&typed[opened..start])), read(&typed[start..]));
    let entries = Path::new(".").join(&folder).read_dir().into_iter().flatten().flatten();
    let candidate = |name: String| {
        let is_hidden = name.starts_with('.') && prefix.is_empty();
        if !name.starts_with(&prefix) || is_hidden || name.contains(char::is_control) {
            return None;
        }
        let end = match folder.join(&name).is_dir() {
            true => Some(std::path::MAIN_SEPARATOR),
            false => quote,
        };
        let mut text = if is_plain { name.clone() } else { escape(&name) };
        text.extend(end);
        Some((name, text))
    };
    let names = entries.filter_map(|entry| entry.file_name().into_string().ok());
    let mut found: Vec<_> = names.filter_map(candidate).take(MAX_ENTRIES).collect();
    found.sort();
    (start, found)
}

fn exists(path: &Path) -> bool {
    path.symlink_metadata().is_ok()
}

fn without_quotes(text: &str) -> &str {
    let inner = |mark: char| text.strip_prefix(mark)?.strip_suffix(mark);
    QUOTES.into_iter().find_map(inner).unwrap_or(text)
}

fn escape(name: &str) -> String {
    let escaped = |c: char| " \\'\"".contains(c).then_some('\\').into_iter().chain([c]);
    name.chars().flat_map(escaped).collect()
}

/// The letter of the drive that a path of Windows starts with, and what follows its root.
fn split_drive(text: &str) -> Option<(char, &str)> {
    match text.as_bytes() {
        [letter, b':', b'\\' | b'/', ..] if letter.is_ascii_alphabetic() => {
            Some((letter.to_ascii_lowercase().into(), &text[3..]))
        }
        _ => None,
    }
}

/// What the meaning of a path depends on.
struct Syntax {
    is_windows: bool,
    home: Option<PathBuf>,
    /// Where the drives of Windows are, if this is Linux inside it.
    drives: Option<PathBuf>,
}

impl Syntax {
    fn here() -> Self {
        let drives = environment::value("WSL_DISTRO_NAME").filter(|_| cfg!(target_os = "linux"));
        let (home, drives) = (environment::home(), drives.map(|_| "/mnt".into()));
        Self { is_windows: cfg!(windows), home, drives }
    }

    fn path(&self, typed: &str) -> PathBuf {
        self.expand(&self.word(typed))
    }

    /// `typed` without its quotes and escapes.
    fn word(&self, typed: &str) -> String {
        let word = self.words(typed, false).and_then(|mut words| words.pop());
        word.unwrap_or_else(|| without_quotes(typed).into())
    }

    /// Removes quotes and escapes, and divides the text at other spaces if it `splits`. A quote inside a
    /// word is an apostrophe, and a backslash before a letter or a digit stays. It is `None` if the quotes
    /// do not pair up.
    fn words(&self, typed: &str, splits: bool) -> Option<Vec<String>> {
        // A terminal that expects PowerShell puts its call operator before a quoted path.
        let call = typed.strip_prefix("& ").filter(|rest| rest.starts_with(QUOTES));
        let typed = call.unwrap_or(typed);
        let is_windows = self.is_windows || split_drive(typed.trim_start_matches(QUOTES)).is_some();
        let (mut words, mut word, mut chars) =
            (Vec::new(), String::new(), typed.chars().peekable());
        let (mut quote, mut may_open) = (None, true);
        while let Some(c) = chars.next() {
            let next = chars.peek().copied();
            let is_escape = |escapes: fn(char) -> bool| !is_windows && next.is_some_and(escapes);
            match (quote, c) {
                (Some('\''), '\'') if is_windows && next == Some('\'') => word.extend(chars.next()),
                (Some(_), _) if quote == Some(c) => {
                    if next.is_some_and(char::is_alphanumeric) {
                        return None;
                    }
                    quote = None;
                }
                (Some('"'), '\\') if is_escape(|c| "\"$`\\".contains(c)) => {
                    word.extend(chars.next())
                }
                (Some(_), _) => word.push(c),
                (None, '"' | '\'') if may_open => quote = Some(c),
                (None, '\\') if is_escape(|c| !c.is_ascii_alphanumeric()) => {
                    word.extend(chars.next())
                }
                (None, ' ') if splits => {
                    words.push(std::mem::take(&mut word));
                    may_open = true;
                }
                (None, _) => {
                    word.push(c);
                    may_open = word == "~/";
                }
            }
        }
        words.push(word);
        words.retain(|word| !word.is_empty());
        quote.is_none().then_some(words)
    }

    /// The path for a word that may be a `file:` URL, or start with `~` or a drive.
    fn expand(&self, word: &str) -> PathBuf {
        let decoded = self.decode_url(word);
        let word = decoded.as_deref().unwrap_or(word);
        let is_separator = |c: char| c == '/' || (c == '\\' && self.is_windows);
        if let (Some(home), Some(rest)) = (&self.home, word.strip_prefix('~'))
            && rest.chars().next().is_none_or(is_separator)
        {
            return home.join(rest.trim_start_matches(is_separator));
        }
        match (&self.drives, split_drive(word)) {
            (Some(drives), Some((letter, rest))) => {
                drives.join(format!("{letter}/{}", rest.replace('\\', "/")))
            }
            _ => word.into(),
        }
    }

    fn decode_url(&self, word: &str) -> Option<String> {
        let (scheme, rest) = word.split_once(':')?;
        let (host, path) = match rest.strip_prefix("//") {
            Some(rest) => rest.split_at(rest.find('/')?),
            None => ("", rest),
        };
        if !scheme.eq_ignore_ascii_case("file") || !path.starts_with('/') {
            return None;
        }
        let path = percent_decode_str(path).decode_utf8().ok()?;
        if !host.is_empty() && !host.eq_ignore_ascii_case("localhost") {
            return self.is_windows.then(|| format!("//{host}{path}"));
        }
        Some(if split_drive(&path[1..]).is_some() { path[1..].into() } else { path.into() })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn syntax(is_windows: bool) -> Syntax {
        let drives = (!is_windows).then(|| "/mnt".into());
        Syntax { is_windows, home: Some("/home/me".into()), drives }
    }

    #[test]
    fn paths_are_read_as_each_terminal_writes_them() {
        for (typed, expected) in [
            ("my photo.png", "my photo.png"),
            (r"/a/my\ photo\ \(1\).png", "/a/my photo (1).png"),
            (r"'/a/it'\''s here.png'", "/a/it's here.png"),
            (r#"'/a/it'"'"'s.png'"#, "/a/it's.png"),
            (r#""/a/\"b\" \$1""#, "/a/\"b\" $1"),
            ("Al's and Bo's", "Al's and Bo's"),
            ("'Al's chat'", "Al's chat"),
            ("'open", "'open"),
            (r"a\b", r"a\b"),
            ("~", "/home/me"),
            (r"~/a\ b", "/home/me/a b"),
            ("~/'a b'", "/home/me/a b"),
            ("\"~/a b\"", "/home/me/a b"),
            ("~other/a", "~other/a"),
            ("100%20", "100%20"),
            ("file:///a/my%20%C3%A9.png", "/a/my é.png"),
            ("'FILE://localhost/a'", "/a"),
            ("file:/a", "/a"),
            ("file://other/a", "file://other/a"),
            (r#""C:\Users\me\(a) b.png""#, "/mnt/c/Users/me/(a) b.png"),
            ("file:///D:/a", "/mnt/d/a"),
        ] {
            assert_eq!(syntax(false).path(typed), Path::new(expected), "{typed}");
        }
        for (typed, expected) in [
            (r"C:\Users\me\.a\(b).png", r"C:\Users\me\.a\(b).png"),
            (r#""\\server\share\a b""#, r"\\server\share\a b"),
            (r"& 'C:\it''s here.png'", r"C:\it's here.png"),
            (r"~\a", "/home/me/a"),
            ("file:///C:/a%20b", "C:/a b"),
            ("file://server/share/a", "//server/share/a"),
        ] {
            assert_eq!(syntax(true).path(typed), Path::new(expected), "{typed}");
        }
        assert_eq!(syntax(false).words(r"a\ b  'c d' e", true).unwrap(), ["a b", "c d", "e"]);
    }

    #[test]
    fn every_short_text_is_read_and_comes_back_from_its_escapes() {
        let alphabet = ['a', 'é', ' ', '\\', '\'', '"', '~', '/', '%', '&'];
        for number in 0..10_000 {
            let name = [1, 10, 100, 1000].map(|unit| alphabet[number / unit % 10]);
            let name = String::from_iter(name);
            assert_eq!(syntax(false).word(&escape(&name)), name.as_str(), "{name}");
            assert!(syntax(true).path(&format!("file://{name}")).components().count() > 0);
        }
    }
}
