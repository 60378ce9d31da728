//! The C engine's environment variables, as options.

use waste_kernels::{Backend, KvBits};

use crate::{Error, Options, Precision, Result};

impl Options {
    /// Applies the `WASTE_*` variables that `docs/cli.md` lists, whose values `variable` gives.
    ///
    /// Threads, CPUs, a width, a GPU and its budget that are set already stay. `WASTE_VERIFY` can only turn verifying on, and
    /// `WASTE_DIRECT` can only turn direct reads off. A blank variable counts as unset.
    ///
    /// ```
    /// let options = waste_model::Options::default().variables(|name| std::env::var(name).ok())?;
    /// # Ok::<(), waste_model::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// [`Error::Option`] names a variable whose value is unusable.
    pub fn variables(mut self, variable: impl Fn(&str) -> Option<String>) -> Result<Self> {
        let text =
            |name: &str| Some(variable(name)?.trim().to_owned()).filter(|text| !text.is_empty());
        let is_on = |name| text(name).map(|text| !text.starts_with('0'));
        let wrong = |name, text: &str, hint: &str| Error::Option {
            name,
            reason: format!("is {text:?}; use {hint}"),
        };
        let number = |name, most: usize| {
            let parse = |text: String| {
                let number = text.parse().ok().filter(|&number| number <= most);
                number.ok_or_else(|| wrong(name, &text, &format!("a number from 0 to {most}")))
            };
            text(name).map(parse).transpose()
        };

        if self.threads == 0 {
            self.threads = number("WASTE_THREADS", 1024)?.unwrap_or(0);
        }
        if let Some(list) = text("WASTE_CPUS").filter(|_| self.cpus.is_none()) {
            let fail = |cause: waste_io::Error| Error::Option {
                name: "WASTE_CPUS",
                reason: cause.to_string(),
            };
            self.cpus = Some(list.parse().map_err(fail)?);
        }
        self.verify |= is_on("WASTE_VERIFY") == Some(true);
        self.buffered |= is_on("WASTE_DIRECT") == Some(false);
        if let Some(name) = text("WASTE_BACKEND") {
            let all: Vec<_> = Backend::available().into_iter().map(Backend::name).collect();
            self.backend = Some(
                Backend::named(&name)
                    .ok_or_else(|| wrong("WASTE_BACKEND", &name, &all.join(", ")))?,
            );
        }
        match text("WASTE_PRECISION").map(|text| text.to_ascii_lowercase()).as_deref() {
            None | Some("fast") => {}
            Some("exact") => self.precision = Precision::Exact,
            Some(other) => return Err(wrong("WASTE_PRECISION", other, "fast or exact")),
        }
        if let Some(bits) = text("WASTE_KV_BITS").filter(|_| self.kv_bits.is_none()) {
            let width = bits.parse().ok().and_then(KvBits::from_bits);
            self.kv_bits = Some(width.ok_or_else(|| wrong("WASTE_KV_BITS", &bits, "32, 16 or 8"))?);
        }
        if let Some(choice) = text("WASTE_GPU").filter(|_| self.gpu.choice.is_none()) {
            self = self
                .gpu(choice.parse().map_err(|_| wrong("WASTE_GPU", &choice, super::gpu::CHOICES))?);
        }
        if let Some(size) = text("WASTE_GPU_BUDGET").filter(|_| self.gpu.budget.is_none()) {
            let bytes = waste_io::parse_size(&size);
            self = self.gpu_budget(
                bytes.map_err(|_| wrong("WASTE_GPU_BUDGET", &size, "a size such as 6G"))?,
            );
        }
        self = match text("WASTE_MLOCK").map(|text| text.to_ascii_lowercase()).as_deref() {
            None | Some("0" | "off") => self,
            Some("trunk") => self.lock_trunk(true),
            Some("cache") => self.lock_cache(true),
            Some("1" | "all" | "both") => self.lock_trunk(true).lock_cache(true),
            Some(other) => return Err(wrong("WASTE_MLOCK", other, "trunk, cache, all or 0")),
        };
        type Setter = fn(Options, usize) -> Options;
        let counts: [(_, _, Setter); 3] = [
            ("WASTE_IO_THREADS", 256, Self::io_threads),
            ("WASTE_IO_DEPTH", 1 << 16, Self::io_depth),
            ("WASTE_LOOKAHEAD", 64, Self::lookahead),
        ];
        for (name, most, set) in counts {
            self = number(name, most)?.into_iter().fold(self, set);
        }
        Ok(self)
    }
}
