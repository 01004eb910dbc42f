use proptest::collection::vec;
use proptest::prelude::*;

use super::*;

const SIGN: Codec = Codec::Sign { block: 64 };
const ALL: [Codec; 7] = [
    Codec::BFloat16,
    Codec::Float16,
    Codec::Quantized { levels: 15 },
    SIGN,
    Codec::Sign { block: 1024 },
    Codec::FourBits,
    Codec::TopK { fraction: 0.1 },
];

fn encoded(codec: Codec, values: &[f64], seed: u64) -> Tensor {
    let values = Tensor::from(values.to_vec());
    let mut message = Tensor::from(vec![0u8; codec.message_len(&values).unwrap()]);
    codec.encode(&values, &mut message, seed).unwrap();
    message
}

fn sum(codec: Codec, len: usize, term: Tensor, base: Option<&Tensor>) -> Vec<f64> {
    let mut target = Tensor::from(vec![0f64; len]);
    codec.add(&mut target, &[(term, 1.0)], base).unwrap();
    target.to_vec().unwrap()
}

fn round_trip(codec: Codec, values: &[f64], seed: u64) -> Vec<f64> {
    sum(codec, values.len(), encoded(codec, values, seed), None)
}

fn squared_distance(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(a, b)| (a - b).powi(2)).sum()
}

#[test]
fn each_format_gives_what_it_defines() {
    let v = [3.0, -1.0, 0.0, -3.0, 3.0];
    assert_eq!(round_trip(SIGN, &v, 0), [2.0, -2.0, 2.0, -2.0, 2.0]);
    assert_eq!(round_trip(Codec::TopK { fraction: 0.3 }, &v, 0), [3.0, 0.0, 0.0, -3.0, 0.0]);
    assert_eq!(round_trip(Codec::TopK { fraction: 1e-9 }, &v, 0), [3.0, 0.0, 0.0, 0.0, 0.0]);
    assert_eq!(round_trip(Codec::TopK { fraction: 1.0 }, &v, 0), v);
    assert_eq!(round_trip(Codec::BFloat16, &[1.003, 1.005], 0), [1.0, 1.0078125]);
    let mixed = [-49.0, 36.2, 1.1, 0.3, 0.2, -7.0];
    assert_eq!(round_trip(Codec::FourBits, &mixed, 0), [-49.0, 36.0, 1.0, 1.0, 0.0, -9.0]);
    let far = [1e5, -1e300, f64::INFINITY];
    assert_eq!(round_trip(Codec::Float16, &far, 0), [65504.0, -65504.0, f64::INFINITY]);
    assert!(round_trip(Codec::BFloat16, &[1e300], 0)[0].is_finite());
    // Both lie on a level, and are shrunk by 1 / (1 + 2 / 25).
    let on_levels = round_trip(Codec::Quantized { levels: 5 }, &[3.0, -4.0], 0);
    assert!(squared_distance(&on_levels, &[3.0 / 1.08, -4.0 / 1.08]) < 1e-28);
}

#[test]
fn messages_are_as_short_as_promised() {
    let like = Tensor::from(vec![0f32; 10_240]);
    assert_eq!(
        ALL.map(|codec| codec.message_len(&like).unwrap()),
        [20480, 20480, 10280, 1920, 1320, 5440, 8192]
    );
}

#[test]
fn zero_stays_zero_and_nan_is_not_hidden() {
    for codec in ALL {
        assert_eq!(round_trip(codec, &[0.0; 9], 0), [0.0; 9], "{codec:?}");
        assert!(round_trip(codec, &[], 0).is_empty());
    }
    // Four bits have no level for it, and take only finite numbers.
    for codec in ALL.into_iter().filter(|codec| !matches!(codec, Codec::FourBits)) {
        assert!(round_trip(codec, &[1.0, f64::NAN], 0)[1].is_nan(), "{codec:?}");
    }
}

#[test]
fn rounding_at_random_has_no_bias_and_contracts() {
    let v: Vec<f64> = (0..64).map(|j| f64::from(1 + j * j).sin()).collect();
    let (omega, square) = (1.0 / (1.0 + 64.0 / 225.0), squared_distance(&v, &[0.0; 64]));
    let draws: Vec<_> =
        (0..2000).map(|seed| round_trip(Codec::Quantized { levels: 15 }, &v, seed)).collect();
    let mean: Vec<_> =
        (0..64).map(|j| draws.iter().map(|q| q[j]).sum::<f64>() / 2000.0 / omega).collect();
    assert!(squared_distance(&mean, &v) < 1e-4 * square);
    let error = draws.iter().map(|q| squared_distance(q, &v)).sum::<f64>() / 2000.0;
    assert!(error <= (1.0 - omega) * square);
}

#[test]
fn bad_settings_and_tensors_are_rejected() {
    let floats = Tensor::from(vec![1f32; 4]);
    assert_eq!(Codec::Quantized { levels: 128 }.message_len(&floats), Err(CodecError::Levels(128)));
    assert_eq!(Codec::TopK { fraction: 0.0 }.message_len(&floats), Err(CodecError::Fraction(0.0)));
    assert_eq!(SIGN.message_len(&vec![1i8].into()), Err(CodecError::DType(DType::Int8)));
    assert_eq!(Codec::Sign { block: 12 }.message_len(&floats), Err(CodecError::Block(12)));
    let short = SIGN.encode(&floats, &mut vec![0u8; 4].into(), 0);
    assert_eq!(short, Err(CodecError::Length { found: 4, expected: 5 }));
}

proptest! {
    #[test]
    fn two_ranks_add_exact_opposites(pairs in vec((-1e3..1e3, -1e3..1e3), 1..3000), seed: u64) {
        let (a, b): (Vec<f64>, Vec<f64>) = pairs.into_iter().unzip();
        for codec in ALL {
            let pull = |to, from| {
                sum(codec, a.len(), encoded(codec, from, seed), Some(&encoded(codec, to, seed)))
            };
            prop_assert!(pull(&a, &b).iter().zip(pull(&b, &a)).all(|(there, back)| *there == -back));
            let error = squared_distance(&round_trip(codec, &a, seed), &a);
            let is_certain = !matches!(codec, Codec::Quantized { .. });
            prop_assert!(!is_certain || error < squared_distance(&a, &vec![0.0; a.len()]));
        }
    }

    #[test]
    fn any_bytes_decode(bytes in vec(any::<u8>(), 200)) {
        for codec in ALL {
            let len = codec.message_len(&vec![0f64; 50].into())?;
            prop_assert_eq!(sum(codec, 50, bytes[..len].to_vec().into(), None).len(), 50);
        }
    }
}
