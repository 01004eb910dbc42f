//! Four bits a number, in which drift correction sends its trackers. The numbers must be finite.
//!
//! A *row* of 64 numbers shares a scale, its largest magnitude. A number is sent as the nearest of
//! the levels 0, 1, 4, 9, ... 49, in 49ths of the scale, with its sign. Evenly spaced levels would
//! round to zero whatever is 14 times smaller than the scale; these do so only from 196 times on.
//!
//! Byte i of a row holds numbers i and i + 32. The scale follows, cut short to a bfloat16.

use super::real::Real;

pub(super) const ROW: usize = 64;
pub(super) const ROW_LEN: usize = PACKED + 2;
const PACKED: usize = ROW / 2;
/// The root of the highest level.
const TOP: u8 = 7;

pub(super) fn encode<T: Real>(v: &[T], bytes: &mut Vec<u8>) {
    let (top, least) = (T::of(TOP.into()), T::of(1e-36));
    // Adding this rounds to a whole number, which is then the sum's lowest bits.
    let shift = T::epsilon().recip() * T::of(1.5);
    for numbers in v.chunks(ROW) {
        let mut row = [T::zero(); ROW];
        row[..numbers.len()].copy_from_slice(numbers);
        let larger = |a: T, b: T| if a > b { a } else { b };
        let mut lanes = [least; 8];
        for eight in row.as_chunks::<8>().0 {
            lanes = std::array::from_fn(|lane| larger(eight[lane].abs(), lanes[lane]));
        }
        let scale = lanes.into_iter().fold(least, larger);
        let factor = top * top / scale;
        let level =
            |number: T| ((number.abs() * factor).sqrt().copysign(number) + shift).low_byte();
        let levels = row.map(|number| level(number).wrapping_add(TOP));
        bytes.extend((0..PACKED).map(|at| levels[at] | levels[at + PACKED] << 4));
        bytes.extend(((f32::of(scale.into()).to_bits() >> 16) as u16).to_ne_bytes());
    }
}

pub(super) fn decode<T: Real>(bytes: &[u8], v: &mut [T]) {
    for (bytes, numbers) in bytes.as_chunks::<ROW_LEN>().0.iter().zip(v.chunks_mut(ROW)) {
        let scale = u32::from(u16::from_ne_bytes([bytes[PACKED], bytes[PACKED + 1]])) << 16;
        let unit = T::of((f32::from_bits(scale) / f32::from(TOP * TOP)).into());
        let number = |level: u8| {
            let root = i16::from(level) - i16::from(TOP);
            T::whole(root * root.abs()) * unit
        };
        let mut row = [T::zero(); ROW];
        for (at, byte) in bytes[..PACKED].iter().enumerate() {
            (row[at], row[at + PACKED]) = (number(byte & 15), number(byte >> 4));
        }
        numbers.copy_from_slice(&row[..numbers.len()]);
    }
}
