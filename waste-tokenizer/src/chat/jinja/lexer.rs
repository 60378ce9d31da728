//! Cuts a template's source into tokens, for the checks and changes that precede its compilation.

/// What a [`Token`] is.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Kind {
    /// Text outside tags, or a comment.
    Text,
    /// `{{` or `{%`, with any mark that controls white space.
    Open,
    /// `}}` or `%}`, likewise.
    Close,
    /// A name, a keyword or digits.
    Word,
    /// A string literal, with its quotes.
    Literal,
    /// One character of an operator, or a bracket.
    Symbol,
}

#[derive(Clone, Copy)]
pub(super) struct Token<'a> {
    pub kind: Kind,
    pub text: &'a str,
    /// The white space that precedes the token inside a tag.
    pub space: &'a str,
}

impl Token<'_> {
    /// Returns 1 for an opening bracket, -1 for a closing one, and otherwise 0.
    pub fn nesting(&self) -> isize {
        match (self.kind, self.text) {
            (Kind::Symbol, "(" | "[" | "{") => 1,
            (Kind::Symbol, ")" | "]" | "}") => -1,
            _ => 0,
        }
    }
}

/// Returns tokens that make up `source`, even if it is malformed.
pub(super) fn tokens(source: &str) -> Vec<Token<'_>> {
    let mut lexer = Lexer { rest: source, tokens: Vec::new() };
    while !lexer.rest.is_empty() {
        let rest = lexer.rest;
        if let Some(comment) = rest.strip_prefix("{#") {
            lexer.take(Kind::Text, "", comment.find("#}").map_or(rest.len(), |at| at + 4));
        } else if rest.starts_with("{{") {
            lexer.tag("}}");
        } else if rest.starts_with("{%") {
            let first = lexer.tokens.len() + 1;
            lexer.tag("%}");
            if lexer.tokens.get(first).is_some_and(|token| token.text == "raw") {
                lexer.text_until(ends_raw_block);
            }
        } else {
            lexer.text_until(|tag| tag[1..].starts_with(['{', '%', '#']));
        }
    }
    lexer.tokens
}

/// Returns the name of the statement whose tag opens at `tokens[at]`, if one does.
pub(super) fn statement<'a>(tokens: &[Token<'a>], at: usize) -> Option<&'a str> {
    let is_statement = tokens[at].kind == Kind::Open && tokens[at].text.starts_with("{%");
    tokens.get(at + 1).filter(|_| is_statement).map(|name| name.text)
}

struct Lexer<'a> {
    rest: &'a str,
    tokens: Vec<Token<'a>>,
}

impl<'a> Lexer<'a> {
    fn take(&mut self, kind: Kind, space: &'a str, len: usize) {
        let text;
        (text, self.rest) = self.rest.split_at(len);
        self.tokens.push(Token { kind, text, space });
    }

    /// Takes the text before the first brace at which `starts_tag` holds.
    fn text_until(&mut self, starts_tag: fn(&str) -> bool) {
        let mut braces = self.rest.match_indices('{').map(|(at, _)| at);
        let len = braces.find(|&at| starts_tag(&self.rest[at..]));
        self.take(Kind::Text, "", len.unwrap_or(self.rest.len()));
    }

    /// Takes a tag, up to the first `end` that is outside brackets.
    fn tag(&mut self, end: &str) {
        self.take(Kind::Open, "", self.rest.len() - without_mark(&self.rest[2..]).len());
        let mut depth = 0_usize;
        loop {
            let rest = self.rest.trim_start();
            let space = &self.rest[..self.rest.len() - rest.len()];
            self.rest = rest;
            if let Some(after) = without_mark(rest).strip_prefix(end).filter(|_| depth == 0) {
                return self.take(Kind::Close, space, rest.len() - after.len());
            }
            let (kind, len) = match rest.chars().next() {
                None => return,
                Some(quote @ ('"' | '\'')) => (Kind::Literal, literal_len(rest, quote)),
                Some(first) if is_in_word(first) => {
                    (Kind::Word, rest.find(|c| !is_in_word(c)).unwrap_or(rest.len()))
                }
                Some(symbol) => (Kind::Symbol, symbol.len_utf8()),
            };
            self.take(kind, space, len);
            depth = depth.saturating_add_signed(self.tokens.last().map_or(0, Token::nesting));
        }
    }
}

fn is_in_word(character: char) -> bool {
    character.is_alphanumeric() || character == '_'
}

/// Returns `text` after any mark that controls white space.
fn without_mark(text: &str) -> &str {
    text.strip_prefix(['-', '+']).unwrap_or(text)
}

fn ends_raw_block(tag: &str) -> bool {
    let inside = tag.strip_prefix("{%").map(|inside| without_mark(inside).trim_ascii_start());
    let end = inside.and_then(|inside| inside.strip_prefix("endraw"));
    end.is_some_and(|end| without_mark(end.trim_ascii_start()).starts_with("%}"))
}

/// Returns the length of the literal that `text` starts with.
fn literal_len(text: &str, quote: char) -> usize {
    let mut characters = text.char_indices().skip(1);
    while let Some((at, character)) = characters.next() {
        if character == quote {
            return at + 1;
        } else if character == '\\' {
            characters.next();
        }
    }
    text.len()
}
