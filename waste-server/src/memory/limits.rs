//! The limits on requests, and the memory that those limits stand for.

use waste_model::Plan;

use crate::Settings;

/// The C engine's limit on a body, which holds where the budget has room for it.
const MAX_BODY_BYTES: u64 = 64 << 20;
/// No longer context lowers the limit on a body of text below this. It holds 128 prompts of 4,096 tokens.
const TEXT_BODY_BYTES: usize = 4 << 20;
/// The memory of a parsed JSON value, with its key and its entry in a list or an object.
const VALUE_BYTES: usize = 256;
/// A body up to this size is read without asking for memory.
pub(crate) const SMALL_BODY_BYTES: usize = 16 << 10;
const CONNECTION_BYTES: usize = (36 << 10) + SMALL_BODY_BYTES;
/// What a slot of the queue has for images: about the pixels of one image of 1,024 patches.
const SLOT_IMAGE_BYTES: usize = 640 << 10;
/// The queue of a batch has the memory of this many slots of a server's, however many lines it holds.
const BATCH_QUEUE_SLOTS: usize = 72;
/// It has this much more for each line, which is enough for a short one.
const BATCH_LINE_BYTES: usize = 8 << 10;
/// The pixels of one position of an image, which stands for four patches.
const POSITION_IMAGE_BYTES: usize = SLOT_IMAGE_BYTES / 256;
/// What compiling or following a grammar may take at the floor of the budget.
const MIN_CONSTRAINT_BYTES: u64 = 7680 << 10;
/// What it may take where the budget has room.
const MAX_CONSTRAINT_BYTES: u64 = 96 << 20;
/// The least memory for the compiled grammars in the queue, which holds a few ordinary ones.
const QUEUED_GRAMMAR_BYTES: u64 = 1 << 20;
/// What the budget must have to spare for a second large body and a second grammar at a time.
const SPARE_FOR_TWO_WORKERS: u64 = 256 << 20;

/// The most alternatives whose log probabilities are given with a token.
pub(crate) const MAX_ALTERNATIVES: usize = 20;

/// The uses of memory by requests that grow with the context.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Purpose {
    /// Bodies that are being read or wait to be prepared, and the preparing of small ones.
    Reading,
    /// Parsing, rendering and tokenizing large bodies.
    Preparing,
    /// The schemas of the grammars that are being compiled.
    Compiling,
    /// The requests that are running or waiting.
    Queue,
    /// The unsent responses that have several replies, log probabilities or lists of tokens, or that
    /// come from the store. It holds the scores of a whole context.
    Responses,
    /// The finished responses that later requests may refer to.
    Store,
    /// The scores of recent prompts.
    Scores,
    /// The tokens of recent replies. It holds eight whole contexts of them.
    Replies,
    /// The text of the page's finished replies. That of a running one lies in its slot of the queue.
    PageReplies,
    /// The decoded images of the requests that are being prepared.
    Images,
}

impl Purpose {
    pub const ALL: [Self; 10] = [
        Self::Reading,
        Self::Preparing,
        Self::Compiling,
        Self::Queue,
        Self::Responses,
        Self::Store,
        Self::Scores,
        Self::Replies,
        Self::PageReplies,
        Self::Images,
    ];
}

/// What a budget has above the server's floor.
#[derive(Clone, Copy, Default)]
pub(super) struct SpareMemory {
    /// All of it. What one request may ask for grows with this.
    pub all: u64,
    /// What a long context leaves of it. The room for many large requests at a time grows with this.
    pub beside_context: u64,
}

/// The limits on requests that have not started.
#[derive(Clone, Copy)]
pub(crate) struct RequestLimits {
    /// The most positions in a prompt and its reply.
    pub context: usize,
    /// The most connections that are open at once.
    pub connections: usize,
    /// The most requests that are accepted at once, running or waiting.
    pub queue_slots: usize,
    /// The memory for compiling one grammar, and also for following one.
    pub constraint_bytes: u64,
    /// How many large bodies are prepared at a time, and also how many grammars are compiled.
    pub heavy_workers: usize,
    /// The memory for grammars that are being compiled, or whose replies have not started.
    pub grammar_pool_bytes: u64,
    takes_images: bool,
    is_batch: bool,
    /// The positions that the floor counts.
    floor_context: usize,
    spare: SpareMemory,
}

impl RequestLimits {
    /// The limits grow with the bytes that the budget has to `spare` above its floor.
    pub(super) fn new(plan: &Plan, settings: &Settings, spare: SpareMemory) -> Self {
        let queue_slots = settings.parallel + settings.queue;
        let constraint_bytes = (MIN_CONSTRAINT_BYTES + spare.all / 64).min(MAX_CONSTRAINT_BYTES);
        let queued_grammars =
            (QUEUED_GRAMMAR_BYTES + spare.beside_context / 64).min(MAX_CONSTRAINT_BYTES);
        // A batch prepares its lines on one thread.
        let has_one = settings.is_batch || spare.beside_context < SPARE_FOR_TWO_WORKERS;
        let heavy_workers = if has_one { 1 } else { 2 };
        Self {
            context: plan.floor_ctx,
            connections: if settings.is_batch { 0 } else { queue_slots + 184 },
            queue_slots,
            constraint_bytes,
            heavy_workers,
            grammar_pool_bytes: heavy_workers as u64 * constraint_bytes + queued_grammars,
            takes_images: plan.decoding_bytes > 0,
            is_batch: settings.is_batch,
            floor_context: plan.floor_ctx,
            spare,
        }
    }

    /// The same limits for another context.
    pub fn with_context(self, context: usize) -> Self {
        Self { context, ..self }
    }

    /// The largest body of a request. It always holds a whole context.
    pub fn body_bytes(&self) -> usize {
        let [(_, long), (_, short)] = self.request_sizes();
        long.max(if self.takes_images { short } else { short.min(TEXT_BODY_BYTES) })
    }

    /// The positions and the body of the two requests that the limits provide for. One has the whole
    /// context and little to spare, and the other has the floor's context and all that is spare. With a
    /// fixed context they are the same.
    fn request_sizes(&self) -> [(usize, usize); 2] {
        let SpareMemory { all, beside_context } = self.spare;
        [(self.context, beside_context), (self.floor_context, all)].map(|(context, spare)| {
            let whole_context = 16 * context as u64;
            let least = if self.takes_images { 16 << 20 } else { 1 << 20 }.max(whole_context);
            (context, (least + spare / 64).min(MAX_BODY_BYTES).max(whole_context) as usize)
        })
    }

    /// The greater `need` of those two requests.
    fn for_either(&self, need: impl Fn(usize, usize) -> usize) -> usize {
        let [long, short] = self.request_sizes().map(|(context, body)| need(context, body));
        long.max(short)
    }

    /// The most values in a body's JSON.
    pub fn json_values(&self) -> usize {
        self.for_either(|context, body| (16 << 10) + context + body / 1024)
    }

    /// The bytes that one slot of the queue stands for. A larger request takes several slots.
    pub fn slot_bytes(&self) -> usize {
        let images = if self.takes_images { SLOT_IMAGE_BYTES } else { 0 };
        let whole = (32 << 10) + 12 * self.context + images;
        match self.is_batch && self.queue_slots > BATCH_QUEUE_SLOTS {
            true => BATCH_LINE_BYTES + whole * BATCH_QUEUE_SLOTS / self.queue_slots,
            false => whole,
        }
    }

    /// The most tokens in all prompts of a request, which is at least three contexts.
    pub fn prompt_tokens(&self) -> usize {
        self.body_bytes().min(self.bytes(Purpose::Queue)) / size_of::<u32>()
    }

    /// The most memory that requests take for one purpose.
    pub fn bytes(&self, purpose: Purpose) -> usize {
        let (body, context) = (self.body_bytes(), self.context);
        match purpose {
            Purpose::Reading => 2 * body,
            Purpose::Preparing => self.preparing_bytes(body, self.json_values()),
            Purpose::Compiling => self.compiling_bytes(self.json_values()),
            Purpose::Queue => self.queue_slots * self.slot_bytes(),
            Purpose::Responses => self.for_either(|context, body| {
                (3 << 20).max(context * scored_token_bytes(MAX_ALTERNATIVES)) + body
            }),
            Purpose::Store | Purpose::PageReplies if self.is_batch => 0,
            Purpose::Store => self.for_either(|_, body| body),
            Purpose::Scores => (1 << 20) + 320 * context,
            Purpose::Replies => (1 << 20) + 32 * context,
            Purpose::PageReplies => 2 << 20,
            Purpose::Images if self.takes_images => {
                self.heavy_workers * POSITION_IMAGE_BYTES * context
            }
            Purpose::Images => 0,
        }
    }

    /// The memory for each worker to parse a body of `len` bytes and this many `json_values`.
    pub fn preparing_bytes(&self, len: usize, json_values: usize) -> usize {
        self.heavy_workers * (2 * len + VALUE_BYTES * json_values)
    }

    /// The memory for each worker to parse schemas of this many `json_values`, and to copy them once.
    pub fn compiling_bytes(&self, json_values: usize) -> usize {
        self.heavy_workers * 2 * VALUE_BYTES * json_values
    }

    /// The memory that is reserved for requests within these limits. Images have theirs in the room
    /// for bodies and for the queue.
    pub(super) fn reserved_bytes(&self) -> u64 {
        let reserved = Purpose::ALL.into_iter().filter(|&purpose| purpose != Purpose::Images);
        let growing: usize = reserved.map(|purpose| self.bytes(purpose)).sum();
        (growing + self.connections * CONNECTION_BYTES) as u64 + self.grammar_pool_bytes
    }

    /// The most memory that requests take beyond what they would with a context of `positions`.
    pub(super) fn bytes_beyond(&self, positions: usize) -> u64 {
        let shorter = self.with_context(positions);
        let more = |purpose| (self.bytes(purpose) - shorter.bytes(purpose)) as u64;
        Purpose::ALL.into_iter().map(more).sum()
    }
}

/// The memory for preparing a small body of `len` bytes and this many `json_values`. Its text is
/// copied several times on its way to being tokens.
pub(crate) fn light_work_bytes(len: usize, json_values: usize) -> usize {
    8 * len + VALUE_BYTES * json_values
}

/// The memory that a response holds for a token with its log probability and these `alternatives`.
pub(crate) fn scored_token_bytes(alternatives: usize) -> usize {
    192 + 8 * alternatives
}
