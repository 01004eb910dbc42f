//! The check that both ends of an edge make of their two headers.

use crate::stamp::{check_threads, have_same_view};
use crate::wire::{Header, Via, Want};
use crate::{Fault, Rank, Signature};

/// Compares the headers that two ranks sent for the edges between them. Both ends reach the same
/// verdict, so a mismatch needs no further message.
pub(crate) fn validate(a: (Rank, &Header), b: (Rank, &Header)) -> Result<(), Fault> {
    let (a, b) = if a.0 < b.0 { (a, b) } else { (b, a) };
    let directions = [(a, b), (b, a)];
    let is_unused = |(sender, receiver): &((Rank, &Header), (Rank, &Header))| {
        matches!((sender.1.offer, receiver.1.want), (_, Want::Declined) | (None, Want::Nothing))
    };
    if !directions.iter().all(is_unused) {
        check_threads((a.0, a.1.stamp), (b.0, b.1.stamp))?;
        if !a.1.signature.agrees_with(&b.1.signature) {
            return Err(Fault::calls((a.0, &a.1.signature), (b.0, &b.1.signature)));
        }
    }
    let mut verdict = Ok(());
    for ((sender, theirs), (receiver, ours)) in directions {
        verdict = verdict.and(match (theirs.offer, ours.want) {
            (Some(_), Want::Nothing) | (None, Want::Bytes { .. })
                if !have_same_view(theirs.stamp, ours.stamp) =>
            {
                return Err(Fault::OtherView);
            }
            (Some(_), Want::Nothing) => Err(Fault::NotReceived { sender, receiver }),
            (None, Want::Bytes { .. }) => Err(Fault::NotSent { sender, receiver }),
            (Some(offer), Want::Bytes { len, .. }) if offer.len != len => {
                Err(Fault::Length { sender, sent: offer.len, receiver, expected: len })
            }
            _ => Ok(()),
        });
    }
    verdict
}

/// The fault of a header that found no edge at `rank`, whose own call had this signature and stamp.
pub(crate) fn validate_stray(
    rank: Rank,
    (signature, stamp): (&Signature, u64),
    peer: Rank,
    header: &Header,
) -> Result<(), Fault> {
    let signature = signature.clone();
    let ours = Header { signature, offer: None, want: Want::Nothing, via: Via::Host, stamp };
    validate((rank, &ours), (peer, header))
}
