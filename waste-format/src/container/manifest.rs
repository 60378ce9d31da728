//! `manifest.json`: a model, and how each of its tensors is stored.

use std::collections::HashMap;
use std::io;
use std::path::Path;

use serde_json::{Map, Value, json};

use crate::container::checksums::{
    Checksums, how_to_seal, is_manifest_intact, seal_manifest, set_crc,
};
use crate::container::table::TABLES_VERSION;
use crate::container::widths::distinct_layouts;
use crate::families::refuse_later_container;
use crate::files::fields::Fields;
use crate::{
    Codebooks, Error, ExpertFormat, FieldError, MANIFEST_FILE, Model, Part, RecordLayout, Role,
    Storage, TableEntry, TableFormat, Tensor, Trellis, TrunkEntry, read_json,
};

/// The newest format version that opens. Every earlier one does too.
pub const NEWEST_VERSION: usize = 3;
const KEYS: [&str; 9] = [
    "format_version",
    "arch",
    "tensor_prefix",
    "config",
    "expert_quant",
    "layers",
    "tables",
    "trunk",
    "checksums",
];

/// The file with one layer's routed experts.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Bank {
    /// The layer's number, from 0.
    pub layer: usize,
    /// A bare file name.
    pub file: String,
    /// The number of records.
    pub experts: usize,
    /// The size of the file.
    pub bytes: u64,
    pub(crate) format: ExpertFormat,
    pub(crate) ends_crc: Option<u32>,
    pub(crate) headers_crc: Option<u32>,
}

/// A model and the place of all its weights, consistent in itself. [`Container`](crate::Container)
/// checks it against files.
#[derive(Clone, Debug)]
pub struct Manifest {
    model: Model,
    /// The layout of the largest records.
    pub(crate) layout: RecordLayout,
    /// The other layouts that some banks have.
    pub(crate) narrower: Vec<RecordLayout>,
    pub(crate) banks: Vec<Bank>,
    pub(crate) tables: Vec<TableEntry>,
    pub(crate) trunk: Vec<TrunkEntry>,
    pub(crate) checksums: Checksums,
    by_name: HashMap<String, usize>,
    extras: Map<String, Value>,
}

impl Manifest {
    /// Reads the manifest of the container in `dir`, and no other file. One that contradicts its
    /// own checksum is refused; [`Container::seal`](crate::Container::seal) accepts an edit.
    pub fn load(dir: impl AsRef<Path>) -> Result<Self, Error> {
        let (dir, path) = (dir.as_ref(), dir.as_ref().join(MANIFEST_FILE));
        let json = Self::read(dir)?;
        // A field that is impossible, or from a newer version, is the more useful thing to name.
        let manifest = Self::from_json(&json).map_err(|fault| fault.in_file(&path))?;
        if !is_manifest_intact(&json).map_err(|fault| fault.in_file(&path))? {
            let reason = format!(
                "does not match its own checksum, so it is damaged or has been edited; copy it \
                 again, or repeat the conversion. {}",
                how_to_seal(dir)
            );
            return Err(Error::invalid(&path, reason));
        }
        Ok(manifest)
    }

    /// The JSON in the manifest file of the container in `dir`.
    pub(crate) fn read(dir: &Path) -> Result<Value, Error> {
        if !dir.metadata().map_err(Error::io(dir))?.is_dir() {
            let reason = "not a folder, so not a container";
            return Err(Error::io(dir)(io::Error::new(io::ErrorKind::NotADirectory, reason)));
        }
        let path = dir.join(MANIFEST_FILE);
        if !path.try_exists().map_err(Error::io(&path))? {
            let reason = "missing: the folder is not a container, or its conversion is unfinished";
            return Err(Error::io(&path)(io::Error::new(io::ErrorKind::NotFound, reason)));
        }
        read_json(&path)
    }

    /// Validates the content of a `manifest.json`, without comparing it with its own checksum.
    pub fn from_json(json: &Value) -> Result<Self, FieldError> {
        let top = Fields::new(json, "")?;
        let version = top.required_int("format_version", 0..=u32::MAX as usize)?;
        if version > NEWEST_VERSION {
            return Err(top.unsupported("format_version"));
        }
        let prefix = top.text("tensor_prefix")?;
        if prefix.is_some_and(|prefix| prefix.len() > 128) {
            return Err(top.invalid("tensor_prefix", "is longer than 128 bytes"));
        }
        let config = top.required("config", top.get("config"))?;
        if version == 0 {
            refuse_later_container(config)?;
        }
        let model = Model::from_manifest(config, prefix)?;
        let quant = top.required("expert_quant", top.object("expert_quant")?)?;
        let mut layout = RecordLayout::new(&model, ExpertFormat::parse(&quant, version)?)?;
        let layers = top.required("layers", top.object("layers")?)?;
        let banks = parse_banks(&layers, &model, &mut layout)?;
        let entries = top.required("trunk", top.array("trunk")?)?.iter().enumerate();
        let trunk = entries.map(|(index, entry)| TrunkEntry::parse(entry, index, version));
        let mut manifest = Self::new(model, layout, banks, trunk.collect::<Result<_, _>>()?)?;
        manifest.tables = TableEntry::parse_all(&top, &manifest.model, version)?;
        manifest.checksums = Checksums::parse(&top, &manifest)?;
        let extras = top.map().iter().filter(|(key, _)| !KEYS.contains(&key.as_str()));
        manifest.extras = extras.map(|(key, value)| (key.clone(), value.clone())).collect();
        Ok(manifest)
    }

    pub(crate) fn new(
        model: Model,
        layout: RecordLayout,
        banks: Vec<Bank>,
        trunk: Vec<TrunkEntry>,
    ) -> Result<Self, FieldError> {
        let field = |name: &str| format!("trunk[{name}]");
        let mut by_name = HashMap::with_capacity(trunk.len());
        for (index, entry) in trunk.iter().enumerate() {
            if by_name.insert(entry.name.clone(), index).is_some() {
                return Err(FieldError::invalid(field(&entry.name), "is listed twice"));
            }
        }
        let tower = model.vision.iter().filter(|tensor| by_name.contains_key(&tensor.name));
        let mut ranges = Vec::new();
        for tensor in model.tensors().into_iter().chain(tower) {
            let missing = || FieldError::Missing { field: field(&tensor.name) };
            let entry = &trunk[*by_name.get(&tensor.name).ok_or_else(missing)?];
            entry.check(tensor)?;
            let parts = [&entry.values, &entry.scales].into_iter().filter(|part| !part.is_empty());
            ranges.extend(parts.map(|part| (part.start, part.end, &entry.name)));
        }
        // With no overlap, the memory that the trunk needs is bounded by the size of its file.
        ranges.sort_unstable();
        if let Some([first, second]) = ranges.array_windows().find(|[a, b]| b.0 < a.1) {
            return Err(FieldError::invalid(field(second.2), format!("overlaps {}", first.2)));
        }
        let (layout, narrower) = distinct_layouts(&model, layout, &banks)?;
        let tables = model.ngram_layers().map(|(layer, ngram)| {
            TableEntry::new(&model, layer, ngram, model.released_table(ngram).narrowed())
        });
        Ok(Self {
            tables: tables.collect(),
            model,
            layout,
            narrower,
            banks,
            trunk,
            checksums: Checksums::default(),
            by_name,
            extras: Map::new(),
        })
    }

    /// The content of `manifest.json`.
    pub fn to_json(&self) -> Value {
        let bank = |bank: &Bank| {
            let mut entry = json!({
                "file": bank.file, "experts": bank.experts, "bytes": bank.bytes,
                "codebook_base": self.layout.codebook_base(bank.layer),
            });
            if let ExpertFormat::Trellis(widths) = bank.format
                && bank.format != self.layout.format()
            {
                entry["bits"] = Part::ALL.map(|part| widths.bits(part)).into();
            }
            set_crc(&mut entry, "ends_crc32", bank.ends_crc);
            set_crc(&mut entry, "headers_crc32", bank.headers_crc);
            (bank.layer.to_string(), entry)
        };
        let tables = self.tables.iter().map(TableEntry::to_json);
        let tables = (!self.tables.is_empty()).then(|| tables.collect());
        let values: [Value; KEYS.len()] = [
            self.format_version().into(),
            self.model.arch.as_str().into(),
            self.model.tensor_prefix.as_str().into(),
            self.model.config().clone(),
            self.layout.format().encoding().to_json(),
            self.banks.iter().map(bank).collect(),
            tables.unwrap_or_default(),
            self.trunk.iter().map(TrunkEntry::to_json).collect(),
            self.checksums.to_json().into(),
        ];
        let known = KEYS.map(String::from).into_iter().zip(values);
        let mut json =
            known.filter(|(_, value)| !value.is_null()).chain(self.extras.clone()).collect();
        if self.checksums.is_sealed {
            seal_manifest(&mut json);
        }
        json
    }

    /// The lowest format version that can express it, which is the one written.
    pub fn format_version(&self) -> usize {
        let trunk = self.trunk.iter().map(|entry| entry.storage.version());
        let tables = self.tables.iter().map(|_| TABLES_VERSION);
        let others = [self.layout.format().encoding().version(), self.model.least_format_version()];
        trunk.chain(tables).chain(others).fold(0, usize::max)
    }

    /// The model.
    pub fn model(&self) -> &Model {
        &self.model
    }

    /// The layout of every expert record, or of the largest ones if layers
    /// [differ in width](Self::layout_of).
    pub fn record_layout(&self) -> &RecordLayout {
        &self.layout
    }

    /// The banks, in layer order.
    pub fn banks(&self) -> &[Bank] {
        &self.banks
    }

    /// The n-gram tables, in layer order.
    pub fn tables(&self) -> &[TableEntry] {
        &self.tables
    }

    /// The same layout with other formats of its n-gram tables. `format` is given the number of each
    /// table, from 0.
    pub fn with_table_formats(mut self, mut format: impl FnMut(usize) -> TableFormat) -> Self {
        let tables = self.model.ngram_layers().enumerate().map(|(number, (layer, ngram))| {
            TableEntry::new(&self.model, layer, ngram, format(number))
        });
        self.tables = tables.collect();
        self
    }

    /// Every entry of the trunk, including any that the model has no use for.
    pub fn trunk(&self) -> &[TrunkEntry] {
        &self.trunk
    }

    /// The entry of one of [`Model::tensors`], which has been checked against it.
    ///
    /// # Panics
    /// If `tensor` belongs to another model, or to a vision tower that the container lacks.
    pub fn entry(&self, tensor: &Tensor) -> &TrunkEntry {
        self.find(&tensor.name).unwrap_or_else(|| panic!("{} is not in this trunk", tensor.name))
    }

    /// The entry with this full name.
    pub fn find(&self, name: &str) -> Option<&TrunkEntry> {
        self.by_name.get(name).map(|&index| &self.trunk[index])
    }

    /// An added top-level key, which changes nothing about the weights.
    pub fn extra(&self, key: &str) -> Option<&Value> {
        self.extras.get(key)
    }

    /// Adds a top-level key.
    ///
    /// # Panics
    /// If the format defines `key`.
    pub fn set_extra(&mut self, key: &str, value: Value) {
        assert!(!KEYS.contains(&key), "`{key}` belongs to the format");
        self.extras.insert(key.to_owned(), value);
    }

    /// The least size of `trunk.bin`.
    pub fn trunk_file_bytes(&self) -> u64 {
        self.trunk.iter().map(TrunkEntry::end).max().unwrap_or(0)
    }

    /// The size of the codebooks that the layers use, as stored.
    pub fn codebook_bytes(&self) -> u64 {
        let vq = self.layout.format().vq();
        (self.banks.len() * vq.map_or(0, |vq| 3 * vq.stages * Codebooks::record_bytes(vq))) as u64
    }

    /// The size of the n-gram tables.
    pub fn table_bytes(&self) -> u64 {
        self.tables.iter().map(TableEntry::bytes).sum()
    }

    /// The size of the trunk, codebooks, banks and n-gram tables together.
    pub fn disk_bytes(&self) -> u64 {
        let banks: u64 = self.banks.iter().map(|bank| bank.bytes).sum();
        self.trunk_file_bytes() + self.codebook_bytes() + banks + self.table_bytes()
    }

    /// The parameters of the text model, without its n-gram tables.
    pub fn params_total(&self) -> u64 {
        self.params(self.model.moe().experts)
    }

    /// The parameters that one token uses. The embedding table counts only if it is also the head.
    pub fn params_active(&self) -> u64 {
        let table = self.model.head.as_ref().map_or(0, |_| self.model.embedding.elements());
        self.params(self.model.moe().top_k) - table as u64
    }

    fn params(&self, experts: usize) -> u64 {
        let count = |tensor: &&Tensor| match tensor.role {
            Role::ExpertBias => experts * tensor.cols(),
            _ => self.entry(tensor).elements(),
        };
        let trunk: usize = self.model.tensors().iter().map(count).sum();
        (trunk + self.banks.len() * experts * 3 * self.layout.width() * self.layout.inner()) as u64
    }

    /// A summary such as `experts VQ3R, trunk Q4G/Q8G/F32`.
    pub fn quantization(&self) -> String {
        let present = Storage::ALL.iter().filter(|&&s| self.trunk.iter().any(|e| e.storage == s));
        let names: Vec<_> = present.map(|storage| storage.name()).collect();
        let summary = format!("experts {}, trunk {}", self.experts_name(), names.join("/"));
        let mut tables: Vec<_> = self.tables.iter().map(|table| table.format.name()).collect();
        tables.dedup();
        if tables.is_empty() { summary } else { format!("{summary}, tables {}", tables.join("/")) }
    }
}

/// The `file` of an entry, which cannot lead out of the container.
pub(super) fn bare_file_name<'a>(entry: &Fields<'a>) -> Result<&'a str, FieldError> {
    let file = entry.required("file", entry.text("file")?)?;
    if matches!(file, "" | "." | "..") || file.contains(['/', '\\', ':', '\0']) {
        return Err(entry.invalid("file", format!("must be a bare file name, not {file:?}")));
    }
    Ok(file)
}

fn parse_banks(
    layers: &Fields,
    model: &Model,
    layout: &mut RecordLayout,
) -> Result<Vec<Bank>, FieldError> {
    let mut banks = Vec::new();
    for (layer, moe) in model.moe_layers() {
        let key = layer.to_string();
        let absent = || layers.invalid(&key, "is missing: that layer has not been converted");
        let bank = layers.object(&key)?.ok_or_else(absent)?;
        let file = bare_file_name(&bank)?;
        let (format, record_bytes) = match (bank.get("bits"), layout.format()) {
            (None, format) => (format, layout.record_bytes()),
            (Some(_), ExpertFormat::Trellis(_)) => {
                let format = ExpertFormat::Trellis(Trellis::parse(&bank)?);
                (format, RecordLayout::new(model, format)?.record_bytes())
            }
            (Some(_), _) => return Err(bank.invalid("bits", "is only for trellis codes")),
        };
        let bytes = moe.experts * record_bytes;
        for (key, expected) in [("experts", moe.experts), ("bytes", bytes)] {
            let found = bank.required_int(key, 0..=usize::MAX)?;
            if found != expected {
                let reason = format!("is {found}, but config and expert_quant imply {expected}");
                return Err(bank.invalid(key, reason));
            }
        }
        if let Some(base) = bank.int("codebook_base", 0..=u16::MAX.into())? {
            layout.codebook_bases[layer] = base;
        }
        banks.push(Bank {
            layer,
            file: file.to_owned(),
            experts: moe.experts,
            bytes: bytes as u64,
            format,
            ends_crc: bank.crc("ends_crc32")?,
            headers_crc: bank.crc("headers_crc32")?,
        });
    }
    match layers.map().keys().find(|&key| banks.iter().all(|b| b.layer.to_string() != *key)) {
        Some(key) => Err(layers.invalid(key, "is not a layer with experts")),
        None => Ok(banks),
    }
}
