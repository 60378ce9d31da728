//! Memory for state, straight from the system.

use std::ops::{Deref, DerefMut};

use memmap2::MmapMut;

/// Zeroed floats that become resident page by page, and go back to the system when dropped.
///
/// An allocator promises neither once it recycles memory, and a server counts on both: it starts
/// and ends sessions all the time, and charges each only for the positions that it holds.
#[derive(Debug)]
pub(crate) struct Pages(MmapMut);

impl Pages {
    /// Maps `len` zeros, or returns `None` if the system refuses.
    pub fn zeros(len: usize) -> Option<Self> {
        let map = MmapMut::map_anon(len.checked_mul(4)?).ok()?;
        // A kernel without huge pages refuses the advice, and has no need of it.
        #[cfg(target_os = "linux")]
        let _ = map.advise(memmap2::Advice::NoHugePage);
        Some(Self(map))
    }
}

impl Deref for Pages {
    type Target = [f32];

    #[inline]
    fn deref(&self) -> &[f32] {
        bytemuck::cast_slice(&self.0)
    }
}

impl DerefMut for Pages {
    #[inline]
    fn deref_mut(&mut self) -> &mut [f32] {
        bytemuck::cast_slice_mut(&mut self.0)
    }
}
