//! What one NCCL group holds: a collective, or a bounded number of sends and receives.

use std::collections::BTreeMap;
use std::ffi::c_int;

use bluefog_engine::{Collective, Rank};
use bluefog_tensor::{DType, Region};

/// A group holds the edges to so many distances around the ranks, which makes at most four times as
/// many transfers. NCCL before 2.29.7 may deadlock on about 254.
const DISTANCES: usize = 48;

pub(crate) const UINT8: c_int = 1;

/// Each peer has at most one entry.
pub(crate) type Side = Vec<(Rank, Region)>;

/// No region is scattered or empty. An allreduce gives the sum, even if a mean is wanted.
pub(crate) enum NcclGroup {
    Transfers { sends: Side, receives: Side },
    Collective { collective: Collective, input: Region, output: Region },
}

impl NcclGroup {
    /// The groups for the transfers of `rank`, in a job of `size`. Both ends put an edge in the same
    /// place, so all ranks can finish their first group, then their second, and so on.
    pub fn split(rank: Rank, size: usize, sends: Side, receives: Side) -> Vec<Self> {
        let mut groups = BTreeMap::<usize, [Side; 2]>::new();
        for (side, transfers) in [sends, receives].into_iter().enumerate() {
            for (peer, region) in transfers.into_iter().filter(|it| !it.1.is_empty()) {
                let distance = peer.abs_diff(rank).min(size - peer.abs_diff(rank));
                groups.entry(distance / DISTANCES).or_default()[side].push((peer, region));
            }
        }
        groups.into_values().map(|[sends, receives]| Self::Transfers { sends, receives }).collect()
    }
}

/// NCCL's `ncclDataType_t`, if it can add such numbers. A complex one counts as two.
pub(crate) fn data_type(dtype: DType) -> Option<c_int> {
    Some(match dtype {
        DType::Int8 => 0,
        DType::UInt8 => UINT8,
        DType::Int32 => 2,
        DType::UInt32 => 3,
        DType::Int64 => 4,
        DType::UInt64 => 5,
        DType::Float16 => 6,
        DType::Float32 | DType::Complex64 => 7,
        DType::Float64 | DType::Complex128 => 8,
        DType::BFloat16 => 9,
        DType::Int16 | DType::UInt16 | DType::Bool | DType::Opaque { .. } => return None,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    /// For each group of a rank that exchanges with all `peers`: its destinations and its sources.
    fn groups(rank: Rank, size: usize, peers: &[Rank]) -> Vec<[Vec<Rank>; 2]> {
        let side = || peers.iter().map(|&peer| (peer, Region::from_vec(vec![0u8]))).collect();
        let ranks = |group| match group {
            NcclGroup::Transfers { sends, receives } => {
                [sends, receives].map(|side| side.into_iter().map(|it| it.0).collect())
            }
            NcclGroup::Collective { .. } => unreachable!(),
        };
        NcclGroup::split(rank, size, side(), side()).into_iter().map(ranks).collect()
    }

    #[test]
    fn a_dense_graph_is_split_alike_at_both_ends_of_every_edge() {
        let size = 301;
        let others = |rank| (0..size).filter(|&peer| peer != rank).collect::<Vec<_>>();
        let all: Vec<_> = (0..size).map(|rank| groups(rank, size, &others(rank))).collect();
        for (rank, own) in all.iter().enumerate() {
            assert_eq!(own.iter().map(|it| it[0].len()).sum::<usize>(), size - 1);
            for (place, [destinations, sources]) in own.iter().enumerate() {
                assert!(destinations.len() + sources.len() <= 192);
                assert!(destinations.iter().all(|&peer| all[peer][place][1].contains(&rank)));
            }
        }
    }

    #[test]
    fn a_ring_or_a_pair_is_one_group_at_any_size() {
        assert_eq!(groups(0, 4096, &[1, 4095]).len(), 1);
        assert_eq!(groups(7, 4096, &[3000]), [[[3000], [3000]]]);
    }
}
