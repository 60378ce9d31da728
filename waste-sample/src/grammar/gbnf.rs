//! From llama.cpp's grammar notation, GBNF, to llguidance's Lark.
//!
//! GBNF has characters, and Lark has a lexer before its parser. Whatever does not recur becomes a
//! terminal, which the lexer matches far faster than the parser could.

use std::collections::{HashMap, HashSet};

use serde_json::{Deserializer, Value};

use super::budget::{Budget, Result};
use super::pattern::Extent;

const MAX_BYTES: usize = 1 << 20;
const MAX_RULES: usize = 512;
/// The most groups and repetitions inside one another.
const MAX_DEPTH: usize = 32;
/// The memory for one node of the tree, or for one character of a class.
const NODE_BYTES: u64 = 128;
/// The lexer copies a terminal into each sequence that uses it. This is the memory for one character.
const COPY_BYTES: u64 = 16;

/// A node of the syntax tree of a GBNF rule.
enum Node<'a> {
    /// One character of a regular expression.
    Character(String),
    /// A quoted string.
    Text(String),
    Rule(&'a str),
    Sequence(Vec<Node<'a>>),
    Choice(Vec<Node<'a>>),
    Repeat(Box<Node<'a>>, String),
}

/// Translates a GBNF grammar, and charges the work to `budget`. With a `frame`, which is a grammar in
/// Lark, the result is that grammar with the translation in place of its JSON.
pub(super) fn to_lark(text: &str, frame: Option<&str>, budget: &mut Budget) -> Result<String> {
    if text.len() > MAX_BYTES {
        return Err("it is over the limit of 1 MiB".into());
    }
    let text = text.trim_start_matches('\u{feff}');
    let mut parser = Parser { rest: text, uses: Vec::new(), budget };
    let rules = parser.rules().map_err(|reason| {
        let before = &text[..text.len() - parser.rest.len()];
        let line = 1 + before.matches('\n').count();
        let column = 1 + before.chars().rev().take_while(|&c| c != '\n').count();
        format!("line {line}, column {column}: {reason}")
    })?;
    let numbers: HashMap<_, _> =
        rules.iter().enumerate().map(|(number, rule)| (rule.0, number)).collect();
    let mut writer = Writer { numbers, regular: HashMap::new(), text: String::new() };
    while let Some((name, body)) = rules
        .iter()
        .find(|(name, body)| !writer.regular.contains_key(name) && writer.is_regular(body))
    {
        writer.regular.insert(name, writer.measure(body, budget)?);
    }
    for (_, body) in rules.iter().filter(|(name, _)| !writer.regular.contains_key(name)) {
        writer.measure(body, budget)?;
    }
    let start = writer.write(&Node::Rule("root"), false)?;
    for (name, body) in &rules {
        let (left, right) =
            (writer.name(name)?, writer.write(body, writer.regular.contains_key(name))?);
        writer.text += &format!("{left}: {right}\n");
    }
    let frame = match frame {
        Some(frame) => replace_json(frame, &start)?,
        None => format!("start: {start}"),
    };
    // Looking for bytes that must follow would never end in a grammar that cannot end.
    Ok(format!("%llguidance {{\"no_forcing\": true}}\n{frame}\n{}", writer.text))
}

/// Puts `expression` in place of each `%json` of a grammar in Lark.
fn replace_json(mut lark: &str, expression: &str) -> Result<String> {
    if !lark.contains("%json") {
        return Err("its frame has no place for an answer".into());
    }
    let mut replaced = String::new();
    while let Some((before, schema)) = lark.split_once("%json") {
        let mut values = Deserializer::from_str(schema).into_iter::<Value>();
        values.next().transpose().map_err(|cause| format!("its frame is malformed: {cause}"))?;
        replaced.extend([before, expression]);
        lark = &schema[values.byte_offset()..];
    }
    Ok(replaced + lark)
}

/// Reads GBNF into a syntax tree.
struct Parser<'a, 'b> {
    rest: &'a str,
    /// Each use of a rule, with the text from there on.
    uses: Vec<(&'a str, &'a str)>,
    budget: &'b mut Budget,
}

impl<'a> Parser<'a, '_> {
    /// Skips whitespace and comments.
    fn skip(&mut self) {
        self.rest = self.rest.trim_start();
        while self.rest.starts_with('#') {
            self.rest = self.rest.trim_start_matches(|c| c != '\n' && c != '\r').trim_start();
        }
    }

    fn eat(&mut self, mark: &str) -> bool {
        self.rest.strip_prefix(mark).map(|rest| self.rest = rest).is_some()
    }

    fn next_is(&mut self, mark: &str) -> bool {
        self.skip();
        self.eat(mark)
    }

    fn take_while(&mut self, is_part: impl Fn(char) -> bool) -> &'a str {
        self.skip();
        let (word, rest) =
            self.rest.split_at(self.rest.find(|c| !is_part(c)).unwrap_or(self.rest.len()));
        self.rest = rest;
        word
    }

    fn name(&mut self) -> &'a str {
        self.take_while(|c| c.is_ascii_alphanumeric() || c == '-' || c == '_')
    }

    fn rules(&mut self) -> Result<Vec<(&'a str, Node<'a>)>> {
        let mut rules: Vec<(&str, Node)> = Vec::new();
        loop {
            let name = self.name();
            if name.is_empty() && self.rest.is_empty() {
                return self.check_uses(&rules).map(|()| rules);
            } else if name.is_empty() && self.rest.starts_with(['<', '!']) {
                return Err("tokens such as `<think>` are not supported; quote their text".into());
            } else if name.is_empty() || !self.next_is("::=") {
                return Err("expected a rule, as in `name ::= \"text\"`".into());
            } else if rules.len() == MAX_RULES {
                return Err(format!("there are over {MAX_RULES} rules"));
            }
            // If a rule is defined twice, the later definition wins.
            rules.retain(|rule| rule.0 != name);
            rules.push((name, self.choice(0)?));
        }
    }

    /// Goes back to the first use of a rule that is not defined, if there is one, and fails there.
    fn check_uses(&mut self, rules: &[(&str, Node)]) -> Result<()> {
        let defined: HashSet<_> = rules.iter().map(|rule| rule.0).collect();
        let Some(&(name, place)) = self.uses.iter().find(|(name, _)| !defined.contains(name))
        else {
            return Ok(());
        };
        self.rest = place;
        Err(format!("there is no rule `{name}`"))
    }

    fn choice(&mut self, depth: usize) -> Result<Node<'a>> {
        let mut choices = Vec::new();
        while choices.is_empty() || self.next_is("|") {
            let items = std::iter::from_fn(|| self.item(depth).transpose());
            choices.push(Node::Sequence(items.collect::<Result<_>>()?));
        }
        Ok(Node::Choice(choices))
    }

    /// Parses the next item of a sequence, or returns `None` at the end of the sequence.
    fn item(&mut self, mut depth: usize) -> Result<Option<Node<'a>>> {
        let deeper = |depth: usize| {
            (depth < MAX_DEPTH)
                .then_some(depth + 1)
                .ok_or(format!("it is nested over {MAX_DEPTH} deep"))
        };
        self.budget.spend(NODE_BYTES)?;
        let mut node = if self.next_is("\"") {
            let characters = std::iter::from_fn(|| (!self.eat("\"")).then(|| self.character()));
            Node::Text(characters.collect::<Result<_>>()?)
        } else if self.eat("[") {
            Node::Character(self.class()?)
        } else if self.eat(".") {
            Node::Character("(?s:.)".into())
        } else if self.eat("(") {
            let group = self.choice(deeper(depth)?)?;
            self.next_is(")").then_some(group).ok_or("expected `)`")?
        } else {
            let (before, name) = (self.rest, self.name());
            if name.is_empty() || self.next_is("::=") {
                self.rest = before;
                return Ok(None);
            }
            self.uses.push((name, before));
            Node::Rule(name)
        };
        while let Some(count) = self.repetition()? {
            self.budget.spend(NODE_BYTES)?;
            (depth, node) = (deeper(depth)?, Node::Repeat(node.into(), count));
        }
        Ok(Some(node))
    }

    fn repetition(&mut self) -> Result<Option<String>> {
        if !self.next_is("{") {
            return Ok(["*", "+", "?"].into_iter().find(|mark| self.eat(mark)).map(Into::into));
        }
        let number = |parser: &mut Self| parser.take_while(|c| c.is_ascii_digit());
        let least = number(self);
        let most = if self.next_is(",") { number(self) } else { least };
        let is_sound = |text: &str| text.is_empty() || text.parse::<u16>().is_ok();
        if least.parse::<u16>().is_ok_and(|least| most.parse().is_ok_and(|most| least > most)) {
            return Err(format!("the range from {least} to {most} is empty"));
        }
        match self.next_is("}") && !least.is_empty() && is_sound(least) && is_sound(most) {
            true => Ok(Some(format!("{{{},{most}}}", least.parse().unwrap_or(0u16)))),
            false => Err("expected `{n}`, `{n,}` or `{n,m}`, with numbers up to 65535".into()),
        }
    }

    fn class(&mut self) -> Result<String> {
        let mut class = String::from(if self.eat("^") { "[^" } else { "[" });
        while !self.eat("]") {
            self.budget.spend(NODE_BYTES)?;
            let first = self.character()?;
            class += &escape(first);
            if !self.rest.starts_with("-]") && self.eat("-") {
                let last = self.character()?;
                if last < first {
                    return Err(format!("the range from {first:?} to {last:?} is empty"));
                }
                class += &format!("-{}", escape(last));
            }
        }
        if class.ends_with(['[', '^']) {
            return Err("the brackets have no character".into());
        }
        Ok(class + "]")
    }

    fn character(&mut self) -> Result<char> {
        let mut chars = self.rest.chars();
        let mut next = || chars.next().ok_or("a quote or a bracket is not closed");
        let character = match next()? {
            '\\' => match next()? {
                't' => '\t',
                'r' => '\r',
                'n' => '\n',
                itself @ ('\\' | '"' | '[' | ']' | '-') => itself,
                kind @ ('x' | 'u' | 'U') => {
                    let len = [('x', 2), ('u', 4)]
                        .into_iter()
                        .find(|pair| pair.0 == kind)
                        .map_or(8, |pair| pair.1);
                    let code = (0..len)
                        .try_fold(0, |code, _| Some(code << 4 | next().ok()?.to_digit(16)?));
                    code.and_then(char::from_u32).ok_or("an escape is not a character's code")?
                }
                other => return Err(format!("`\\{other}` is not an escape")),
            },
            plain => plain,
        };
        self.rest = chars.as_str();
        Ok(character)
    }
}

/// Writes a character so that it means nothing else in a regular expression.
fn escape(character: char) -> String {
    format!("\\x{{{:x}}}", u32::from(character))
}

/// Writes the syntax tree as Lark. Its names have a prefix, which keeps them apart from a frame's.
struct Writer<'a> {
    numbers: HashMap<&'a str, usize>,
    /// The rules that lead to no recursion.
    regular: HashMap<&'a str, Extent>,
    text: String,
}

impl Writer<'_> {
    fn is_regular(&self, node: &Node) -> bool {
        match node {
            Node::Character(_) | Node::Text(_) => true,
            Node::Rule(name) => self.regular.contains_key(name),
            Node::Sequence(nodes) | Node::Choice(nodes) => {
                nodes.iter().all(|node| self.is_regular(node))
            }
            Node::Repeat(node, _) => self.is_regular(node),
        }
    }

    /// Pays for the terminals in `node`, with the regular rules that they use written out.
    fn measure(&self, node: &Node, budget: &mut Budget) -> Result<Extent> {
        let mut each = |nodes: &[Node]| -> Result<Vec<_>> {
            nodes.iter().map(|node| self.measure(node, budget)).collect()
        };
        Ok(match node {
            Node::Character(_) => Extent::text(1),
            Node::Text(text) => Extent::text(text.len() as u64),
            Node::Rule(name) => self.regular.get(name).copied().unwrap_or(Extent::text(1)),
            Node::Choice(nodes) => Extent::choice(&each(nodes)?),
            Node::Sequence(nodes) => {
                let extent = Extent::sequence(&each(nodes)?)?;
                if nodes.len() > 1 {
                    budget.spend(extent.length.saturating_mul(COPY_BYTES))?;
                }
                extent
            }
            Node::Repeat(node, count) => {
                let is_optional = count == "*" || count == "?" || count.starts_with("{0,");
                self.measure(node, budget)?.repeat(u64::from(!is_optional))
            }
        })
    }

    fn name(&self, rule: &str) -> Result<String> {
        let number = self.numbers.get(rule).ok_or_else(|| format!("there is no rule `{rule}`"))?;
        Ok(format!("{}{number}", if self.regular.contains_key(rule) { "GBNF_R" } else { "gbnf_r" }))
    }

    fn write(&mut self, node: &Node, in_terminal: bool) -> Result<String> {
        if !in_terminal && self.is_regular(node) {
            return self.terminal(std::slice::from_ref(node));
        }
        Ok(match node {
            Node::Character(pattern) => format!("/{pattern}/"),
            // Lark takes JSON's escapes, and no raw DEL.
            Node::Text(text) => Value::from(&**text).to_string().replace('\x7f', "\\u007f"),
            Node::Rule(name) => self.name(name)?,
            Node::Repeat(_, count) if count == "{0,0}" => "\"\"".into(),
            Node::Repeat(node, count) => format!("({}){count}", self.write(node, in_terminal)?),
            Node::Choice(nodes) => {
                let each = nodes.iter().map(|node| self.write(node, in_terminal));
                format!("({})", each.collect::<Result<Vec<_>>>()?.join(" | "))
            }
            Node::Sequence(nodes) if in_terminal => self.concatenate(nodes)?,
            Node::Sequence(nodes) => {
                let runs: Vec<_> =
                    nodes.chunk_by(|a, b| self.is_regular(a) && self.is_regular(b)).collect();
                let write = |run: &[Node]| match self.is_regular(&run[0]) {
                    true => self.terminal(run),
                    false => self.write(&run[0], false),
                };
                runs.into_iter().map(write).collect::<Result<Vec<_>>>()?.join(" ")
            }
        })
    }

    /// Writes regular nodes one after another, as the body of a terminal.
    fn concatenate(&mut self, nodes: &[Node]) -> Result<String> {
        let each = nodes.iter().map(|node| self.write(node, true)).collect::<Result<Vec<_>>>()?;
        Ok(if each.is_empty() { "\"\"".into() } else { each.join(" ") })
    }

    /// Adds a terminal that matches `nodes` in order, and returns its name.
    fn terminal(&mut self, nodes: &[Node]) -> Result<String> {
        let (body, name) = (self.concatenate(nodes)?, format!("GBNF_T{}", self.text.len()));
        self.text += &format!("{name}: {body}\n");
        Ok(name)
    }
}
