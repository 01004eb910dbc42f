//! Writing past the caches, for bytes that this core will not read again soon.
#![allow(unsafe_code)]

use std::ptr;

/// The unit of a streamed store, and its alignment.
pub(crate) const WORD: usize = 16;

/// How bytes are written. The result is the same.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Stores {
    /// Each line is fetched from wherever it is, and then stays in this core's cache.
    #[default]
    Cached,
    /// Straight to memory. Other threads may miss them until [`Stores::fence`].
    Streamed,
}

impl Stores {
    /// Copies `len` bytes with this kind of store.
    ///
    /// # Safety
    /// As for [`ptr::copy_nonoverlapping`].
    pub unsafe fn copy(self, source: *const u8, target: *mut u8, len: usize) {
        // SAFETY: the three parts make up the caller's `len` bytes, and the middle is aligned.
        unsafe {
            if self == Self::Cached {
                return ptr::copy_nonoverlapping(source, target, len);
            }
            let start = target.align_offset(2 * WORD).min(len);
            let end = len - (len - start) % (2 * WORD);
            ptr::copy_nonoverlapping(source, target, start);
            stream_pairs(source.add(start), target.add(start), end - start);
            ptr::copy_nonoverlapping(source.add(end), target.add(end), len - end);
        }
    }

    /// Orders the stores so far before any that follows. Nothing may touch their bytes before.
    pub fn fence(self) {
        #[cfg(target_arch = "x86_64")]
        if self == Self::Streamed {
            // SAFETY: every x86-64 has SSE.
            unsafe { std::arch::x86_64::_mm_sfence() };
        }
    }
}

/// # Safety
/// As for [`stream_words`], with multiples of two words.
unsafe fn stream_pairs(source: *const u8, target: *mut u8, len: usize) {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx") {
        use std::arch::x86_64::{_mm256_loadu_si256, _mm256_stream_si256};
        #[target_feature(enable = "avx")]
        unsafe fn with_avx(source: *const u8, target: *mut u8, len: usize) {
            for at in (0..len).step_by(2 * WORD) {
                // SAFETY: the caller's promise.
                unsafe {
                    _mm256_stream_si256(
                        target.add(at).cast(),
                        _mm256_loadu_si256(source.add(at).cast()),
                    );
                }
            }
        }
        // SAFETY: the CPU has the feature; the rest is the caller's promise.
        return unsafe { with_avx(source, target, len) };
    }
    // SAFETY: the caller's promise.
    unsafe { stream_words(source, target, len) }
}

/// # Safety
/// As for [`ptr::copy_nonoverlapping`]; `target` and `len` are multiples of [`WORD`].
#[inline(always)]
pub(crate) unsafe fn stream_words(source: *const u8, target: *mut u8, len: usize) {
    #[cfg(target_arch = "x86_64")]
    for offset in (0..len / WORD).map(|word| word * WORD) {
        use std::arch::x86_64::{_mm_loadu_si128, _mm_stream_si128};
        // SAFETY: the caller's promise; every x86-64 has SSE2.
        unsafe {
            _mm_stream_si128(target.add(offset).cast(), _mm_loadu_si128(source.add(offset).cast()));
        }
    }
    // Other processors notice a run of whole lines by themselves.
    #[cfg(not(target_arch = "x86_64"))]
    // SAFETY: the caller's promise.
    unsafe {
        ptr::copy_nonoverlapping(source, target, len);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_streamed_copy_writes_its_bytes_and_no_others() {
        let source: Vec<u8> = (1..=100).collect();
        for (start, len) in (0..=2 * WORD).flat_map(|start| (0..=100).map(move |len| (start, len)))
        {
            let (mut target, mut expected) = ([0u8; 160], [0u8; 160]);
            expected[start..start + len].copy_from_slice(&source[..len]);
            // SAFETY: both have room for `len` bytes.
            unsafe { Stores::Streamed.copy(source.as_ptr(), target[start..].as_mut_ptr(), len) };
            Stores::Streamed.fence();
            assert_eq!(target, expected);
        }
    }
}
