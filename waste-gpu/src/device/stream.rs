//! Gathering uploads and dispatches into few submissions, of which one is filled while another runs.
//!
//! A submission copies its uploads to the buffer [`Stream::uploads`], runs its dispatches, and copies
//! [`Stream::results`] back. What lies in either buffer lasts only for that submission.
//!
//! On Metal, wgpu does not report a submission that the system has cut short, and the results would then be
//! those of an earlier one. So each submission uploads its number, which its last dispatch returns as a receipt.

use bytemuck::Pod;
use wgpu::{Buffer, BufferUsages};

use super::{Counters, Device, Fault};
use crate::adapter::RECEIPT_BYTES;
use crate::shaders::Shader;
use crate::shaders::records::Combination;
use crate::sizes::{SLOTS, UPLOAD_ALIGN};
use crate::{Kind, Result, Sizes};

/// The multiply-adds after which a submission takes no more, since some systems limit the time of a whole
/// one. The slowest card needs a fraction of a second for the first, and the slowest integrated GPU for the second.
const SUBMISSION_WORK: usize = 1 << 37;
const INTEGRATED_SUBMISSION_WORK: usize = 1 << 35;
/// The bytes of a dispatch's record that a shader may read.
const RECORD_BYTES: usize = 64;

/// What some work takes of a submission, or what a submission has left.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Room {
    pub upload_bytes: usize,
    pub result_floats: usize,
    pub multiply_adds: usize,
}

impl Room {
    /// How many units of work fit, if each takes `unit`.
    pub fn count(self, unit: Self) -> usize {
        let pairs = [
            (self.upload_bytes, unit.upload_bytes),
            (self.result_floats, unit.result_floats),
            (self.multiply_adds, unit.multiply_adds),
        ];
        pairs
            .into_iter()
            .filter_map(|(room, unit)| room.checked_div(unit))
            .min()
            .unwrap_or(usize::MAX)
    }
}

/// The buffers of a dispatch. One that needs no weights names its input twice.
pub(crate) struct Buffers {
    pub weights: Buffer,
    pub input: Buffer,
    pub output: Buffer,
}

/// Where some rows of results go. They lie one after another on the device.
pub(crate) struct Delivery {
    /// Which of the caller's slices gets them, from which place on, and how far apart.
    pub target: usize,
    pub start: usize,
    pub stride: usize,
    pub rows: usize,
    pub cols: usize,
}

enum Command {
    Dispatch {
        shader: Shader,
        record: usize,
        buffers: Buffers,
        workgroups: [usize; 3],
    },
    /// Copies so many bytes of the uploads to a buffer, at an offset.
    Keep {
        start: usize,
        bytes: usize,
        buffer: Buffer,
        offset: usize,
    },
}

/// The buffers through which the CPU reaches one submission.
struct Slot {
    staging: Buffer,
    readback: Buffer,
    deliveries: Vec<Delivery>,
    running: Option<wgpu::SubmissionIndex>,
    /// The receipt that is due, with its place among the results.
    receipt: (f32, usize),
}

/// The submissions to one device.
pub(crate) struct Stream {
    pub device: Device,
    pub uploads: Buffer,
    pub results: Buffer,
    pub counters: Counters,
    /// A test may have a fault occur in the submission of this number.
    pub fault: Option<(Fault, u64)>,
    /// The first is being filled.
    slots: Vec<Slot>,
    commands: Vec<Command>,
    /// The records and lists that the commands refer to, and their buffer, which grows.
    table: Vec<u32>,
    table_buffer: Buffer,
    record_align: usize,
    capacity: Room,
    used: Room,
}

impl Stream {
    pub fn new(device: Device, kind: Kind, sizes: &Sizes) -> Result<Self> {
        let capacity = Room {
            upload_bytes: sizes.upload_bytes,
            result_floats: sizes.result_bytes / 4,
            multiply_adds: if kind == Kind::Shared {
                INTEGRATED_SUBMISSION_WORK
            } else {
                SUBMISSION_WORK
            },
        };
        let [upload_bytes, result_bytes] =
            [sizes.upload_bytes, sizes.result_bytes].map(|bytes| bytes + RECEIPT_BYTES);
        let slot = |_| {
            Ok(Slot {
                staging: device
                    .buffer(upload_bytes, BufferUsages::MAP_WRITE | BufferUsages::COPY_SRC)?,
                readback: device
                    .buffer(result_bytes, BufferUsages::MAP_READ | BufferUsages::COPY_DST)?,
                deliveries: Vec::new(),
                running: None,
                receipt: (0.0, 0),
            })
        };
        Ok(Self {
            uploads: device
                .storage(upload_bytes, BufferUsages::COPY_DST | BufferUsages::COPY_SRC)?,
            results: device.storage(result_bytes, BufferUsages::COPY_SRC)?,
            counters: Counters::default(),
            fault: None,
            slots: (0..SLOTS).map(slot).collect::<Result<_>>()?,
            commands: Vec::new(),
            table: Vec::new(),
            table_buffer: table_buffer(&device, RECORD_BYTES)?,
            record_align: device.inner.limits().min_storage_buffer_offset_alignment as usize,
            capacity,
            used: Room::default(),
            device,
        })
    }

    /// Forgets whatever a caller has left unfinished.
    pub fn start(&mut self) -> Result<()> {
        self.device.check()?;
        self.slots.iter_mut().for_each(|slot| slot.deliveries.clear());
        self.clear();
        Ok(())
    }

    fn clear(&mut self) {
        self.commands.clear();
        self.table.clear();
        self.used = Room::default();
    }

    /// What an empty submission holds.
    pub fn capacity(&self) -> Room {
        self.capacity
    }

    /// What the present submission has left.
    pub fn room(&self) -> Room {
        Room {
            upload_bytes: self.capacity.upload_bytes - self.used.upload_bytes,
            result_floats: self.capacity.result_floats - self.used.result_floats,
            multiply_adds: self.capacity.multiply_adds.saturating_sub(self.used.multiply_adds),
        }
    }

    /// Starts another submission, unless the present one has the room that is `needed`.
    pub fn make_room(&mut self, needed: Room, targets: &mut [&mut [f32]]) -> Result<()> {
        if self.room().count(needed) == 0 { self.submit(targets) } else { Ok(()) }
    }

    /// Adds bytes to the uploads, and returns their place.
    pub fn upload(&mut self, bytes: &[u8]) -> Result<usize> {
        assert!(bytes.len() <= self.room().upload_bytes, "the upload exceeds the workload");
        self.write(bytes)
    }

    fn write(&mut self, bytes: &[u8]) -> Result<usize> {
        let start = self.used.upload_bytes;
        self.used.upload_bytes += bytes.len().next_multiple_of(UPLOAD_ALIGN);
        if !bytes.is_empty() {
            let range = start as u64..self.used.upload_bytes as u64;
            let view = self.slots[0].staging.get_mapped_range_mut(range);
            view.map_err(|error| self.device.lose(error))?
                .slice(..bytes.len())
                .copy_from_slice(bytes);
        }
        Ok(start)
    }

    /// Uploads bytes to a buffer that outlasts the submission.
    pub fn keep(&mut self, bytes: &[u8], buffer: &Buffer, offset: usize) -> Result<()> {
        let step = self.capacity.upload_bytes;
        for (part, offset) in bytes.chunks(step).zip((offset..).step_by(step)) {
            self.make_room(Room { upload_bytes: part.len(), ..Room::default() }, &mut [])?;
            let (start, bytes) = (self.upload(part)?, part.len().next_multiple_of(UPLOAD_ALIGN));
            self.commands.push(Command::Keep { start, bytes, buffer: buffer.clone(), offset });
        }
        Ok(())
    }

    /// Adds items to the table, and returns their place in it.
    pub fn list<T: Pod>(&mut self, items: &[T]) -> u32 {
        let (start, bytes) = (self.table.len(), bytemuck::cast_slice(items));
        self.table.resize(start + bytes.len().div_ceil(4), 0);
        bytemuck::cast_slice_mut::<_, u8>(&mut self.table[start..])[..bytes.len()]
            .copy_from_slice(bytes);
        start as u32
    }

    /// Sets aside room among the results, and returns its place.
    pub fn deliver(&mut self, delivery: Delivery) -> usize {
        let start = self.used.result_floats;
        self.used.result_floats += delivery.rows * delivery.cols;
        assert!(
            self.used.result_floats <= self.capacity.result_floats,
            "the result exceeds the workload"
        );
        self.slots[0].deliveries.push(delivery);
        start
    }

    /// Counts work against the present submission.
    pub fn charge(&mut self, multiply_adds: usize) {
        self.used.multiply_adds += multiply_adds;
    }

    pub fn dispatch(
        &mut self,
        shader: Shader,
        record: impl Pod,
        buffers: Buffers,
        workgroups: [usize; 3],
    ) {
        let start = self.table.len().next_multiple_of(self.record_align / 4);
        self.table.resize(start, 0);
        self.list(&[record]);
        self.table.resize(start + RECORD_BYTES / 4, 0);
        self.commands.push(Command::Dispatch { shader, record: 4 * start, buffers, workgroups });
    }

    /// Submits what has been gathered. It then waits for the submission before, whose slot is the next
    /// to be filled, and writes the results of that one to `targets`.
    pub fn submit(&mut self, targets: &mut [&mut [f32]]) -> Result<()> {
        if self.commands.is_empty() {
            return Ok(());
        }
        self.counters.submissions += 1;
        let fault = self.fault.filter(|&(_, number)| number == self.counters.submissions);
        self.ask_for_receipt()?;
        if matches!(fault, Some((Fault::Silent, _))) {
            self.commands.clear();
        }
        let commands = self.encode()?;
        let slot = &mut self.slots[0];
        slot.staging.unmap();
        slot.running = self.device.queue.submit([commands]);
        if slot.running.is_none() {
            self.device.wait(None)?;
            return Err(self.device.lose("it took no more work"));
        }
        // A mapping that fails shows when its bytes are asked for.
        slot.staging.map_async(wgpu::MapMode::Write, .., drop);
        slot.readback.map_async(wgpu::MapMode::Read, .., drop);
        self.counters.uploaded_bytes += (self.used.upload_bytes + 4 * self.table.len()) as u64;
        self.counters.returned_bytes += 4 * self.used.result_floats as u64;
        if matches!(fault, Some((Fault::Destroyed, _))) {
            self.device.inner.destroy();
        }
        self.clear();
        self.slots.rotate_left(1);
        self.retire(0, targets)
    }

    /// Submits what has been gathered, and waits for all results.
    pub fn finish(&mut self, targets: &mut [&mut [f32]]) -> Result<()> {
        self.submit(targets)?;
        (0..SLOTS).try_for_each(|slot| self.retire(slot, targets))
    }

    /// The receipt is a sum whose one term is the uploaded number. That is offset to look like no result.
    fn ask_for_receipt(&mut self) -> Result<()> {
        let (number, place) =
            ((self.counters.submissions % (1 << 22) + (3 << 22)) as f32, self.used.result_floats);
        let row = self.write(&number.to_le_bytes())? / 4;
        self.used.result_floats += 1;
        self.slots[0].receipt = (number, place);
        let choices = self.list(&[row as u32, 1f32.to_bits()]);
        let record = Combination { choices, top_k: 1, cols: 1, output: place as u32 };
        let (input, output) = (self.uploads.clone(), self.results.clone());
        self.dispatch(
            Shader::Combine,
            record,
            Buffers { weights: input.clone(), input, output },
            [1; 3],
        );
        Ok(())
    }

    fn encode(&mut self) -> Result<wgpu::CommandBuffer> {
        let table: &[u8] = bytemuck::cast_slice(&self.table);
        if table.len() as u64 > self.table_buffer.size() {
            self.table_buffer = table_buffer(&self.device, table.len().next_power_of_two())?;
        }
        self.device.queue.write_buffer(&self.table_buffer, 0, table);
        let (slot, used) = (&self.slots[0], self.used);
        let mut encoder = self.device.inner.create_command_encoder(&Default::default());
        encoder.copy_buffer_to_buffer(&slot.staging, 0, &self.uploads, 0, used.upload_bytes as u64);
        for command in &self.commands {
            if let &Command::Keep { start, bytes, ref buffer, offset } = command {
                let [start, bytes, offset] = [start, bytes, offset].map(|number| number as u64);
                encoder.copy_buffer_to_buffer(&self.uploads, start, buffer, offset, bytes);
            }
        }
        let mut pass = encoder.begin_compute_pass(&Default::default());
        for command in &self.commands {
            if let &Command::Dispatch { shader, record, ref buffers, workgroups } = command {
                pass.set_pipeline(&self.device.pipeline(shader)?);
                pass.set_bind_group(0, &self.bind(record, buffers), &[]);
                let [x, y, z] = workgroups.map(|count| count as u32);
                pass.dispatch_workgroups(x, y, z);
            }
        }
        drop(pass);
        let result_bytes = 4 * used.result_floats as u64;
        encoder.copy_buffer_to_buffer(&self.results, 0, &slot.readback, 0, result_bytes);
        let commands = encoder.finish();
        self.device.check().map(|()| commands)
    }

    fn bind(&self, record: usize, Buffers { weights, input, output }: &Buffers) -> wgpu::BindGroup {
        let record = wgpu::BindingResource::Buffer(wgpu::BufferBinding {
            buffer: &self.table_buffer,
            offset: record as u64,
            size: wgpu::BufferSize::new(RECORD_BYTES as u64),
        });
        let whole =
            [&self.table_buffer, weights, weights, input, output].map(Buffer::as_entire_binding);
        let entry = |(resource, binding)| wgpu::BindGroupEntry { binding, resource };
        self.device.inner.create_bind_group(&wgpu::BindGroupDescriptor {
            label: None,
            layout: &self.device.bindings,
            entries: &Vec::from_iter(std::iter::once(record).chain(whole).zip(0..).map(entry)),
        })
    }

    /// Waits for a slot's submission if it has one, and writes its results to `targets`.
    fn retire(&mut self, slot: usize, targets: &mut [&mut [f32]]) -> Result<()> {
        let Slot { readback, deliveries, running, receipt: (number, place), .. } =
            &mut self.slots[slot];
        let Some(submission) = running.take() else { return Ok(()) };
        self.counters.waits += 1;
        self.device.wait(Some(submission))?;
        let view = readback.get_mapped_range(..).map_err(|error| self.device.lose(error))?;
        if view[4 * *place..][..4] != number.to_le_bytes() {
            return Err(self.device.lose("it did not finish its work"));
        }
        let mut rest = &view[..];
        for Delivery { target, start, stride, rows, cols } in deliveries.drain(..) {
            for row in targets[target][start..].chunks_mut(stride).take(rows) {
                let bytes = rest.split_off(..4 * cols).expect("the results hold every delivery");
                bytemuck::cast_slice_mut(&mut row[..cols]).copy_from_slice(bytes);
            }
        }
        drop(view);
        readback.unmap();
        Ok(())
    }
}

fn table_buffer(device: &Device, bytes: usize) -> Result<Buffer> {
    device.storage(bytes, BufferUsages::COPY_DST)
}
