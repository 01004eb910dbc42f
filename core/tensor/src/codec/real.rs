//! The numbers that codecs take.

use bytemuck::Pod;
use num_traits::Float;

/// `f32` or `f64`.
pub(super) trait Real: Float + Pod + Into<f64> {
    fn of(value: f64) -> Self {
        num_traits::cast(value).expect("floats always convert")
    }

    fn whole(value: i16) -> Self;

    /// The lowest bits of the mantissa.
    fn low_byte(self) -> u8;
}

macro_rules! reals {
    ($($float:ty),*) => {$(
        impl Real for $float {
            fn whole(value: i16) -> Self {
                value.into()
            }

            fn low_byte(self) -> u8 {
                self.to_bits() as u8
            }
        }
    )*};
}

reals!(f32, f64);
