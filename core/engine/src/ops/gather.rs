//! Concatenating tensors along dimension 0. The ranks first tell one another their numbers of rows.

use std::ops::Range;

use bluefog_membership::{Rank, Scope};
use bluefog_tensor::{Alias, Region, Tensor};

use super::collective::collective;
use super::direct::agree;
use super::header_allgather::{SMALL, header_allgather, opening_allgather};
use super::neighbor::{Nodes, Weights};
use crate::exchange::{Exchange, Next};
use crate::{Call, Collective, Fault, Form, Group, Kind, Operation, Signature};

const COUNT: usize = size_of::<u64>();

fn row_count(tensor: &Tensor) -> Region {
    Region::from_vec(vec![tensor.shape().first().map_or(1, |&rows| rows as u64)])
}

/// Allocates the result, and gives the bytes that each part takes in it.
async fn lay_out(
    call: &Call,
    like: &Tensor,
    counts: &[u64],
) -> Result<(Tensor, Vec<Range<usize>>), Fault> {
    let form = Form::of(like);
    let row_len =
        form.row().iter().fold(like.dtype().size(), |len, &extent| len.saturating_mul(extent));
    let (mut rows, mut parts) = (0usize, Vec::new());
    for &count in counts {
        let end = rows.saturating_add(count as usize);
        parts.push(rows.saturating_mul(row_len)..end.saturating_mul(row_len));
        rows = end;
    }
    let region = call.allocate_like(like.region(), rows.saturating_mul(row_len)).await?;
    let shape = [rows].iter().chain(form.row()).copied().collect();
    let output = Tensor::new(region, like.dtype(), shape)
        .ok_or_else(|| call.reject("the result would have too many rows"))?;
    Ok((output.with_layout(like.layout()), parts))
}

/// The tensors of all ranks that are not absent, in order of rank. Small ones take 2 ceil(log2 n)
/// rounds in all; large ones go straight to each rank.
pub fn allgather(tensor: Tensor) -> Operation {
    Operation::new(Signature::new(Kind::Allgather, Some(&tensor)), |call| async move {
        collective(&call, |group| gather(&call, group, &tensor)).await.map(Some)
    })
    .collective(Scope::Working)
}

async fn gather(call: &Call, group: Group, tensor: &Tensor) -> Result<Tensor, Fault> {
    let (count, on_device) = (row_count(tensor), tensor.device().is_some());
    let entries = opening_allgather(call, &group, &count, |_| COUNT, on_device).await?;
    let counts: Vec<u64> = (0..group.len).flat_map(|index| entries.entry(index).to_vec()).collect();
    let agreed = match call.has_met_device() && counts.iter().all(|&count| count == counts[0]) {
        true => Box::pin(agree(call, &group, tensor.region(), Collective::Allgather)).await?,
        false => None,
    };
    let (output, parts) = lay_out(call, tensor, &counts).await?;
    let part = |index: usize| output.region().slice(parts[index].clone());
    if let Some(agreed) = agreed {
        Box::pin(agreed.run(tensor.region(), output.region(), true)).await?;
    } else if output.region().len() <= SMALL {
        let entries =
            header_allgather(call, &group, tensor.region(), |index| parts[index].len()).await?;
        // The table starts with this rank's entry, and wraps round.
        let (table, len) = (entries.into_table(), output.region().len());
        let (start, rest) = (parts[group.index].start, len - parts[group.index].start);
        call.copy(&output.region().slice(start..len), &table.slice(0..rest)).await?;
        call.copy(&output.region().slice(0..start), &table.slice(rest..len)).await?;
    } else {
        let mut exchange = Exchange::default();
        for (index, peer) in group.others() {
            exchange.send(peer, tensor.region().share());
            exchange.receive(peer, part(index));
        }
        call.exchange(exchange).await?;
        call.copy(&part(group.index), tensor.region()).await?;
    }
    Ok(output)
}

/// A copy of `whole` without the parts whose counts are now zero.
async fn compacted(
    call: &Call,
    whole: &Tensor,
    parts: &[Range<usize>],
    counts: &[u64],
) -> Result<Tensor, Fault> {
    let (output, kept) = lay_out(call, whole, counts).await?;
    for (to, from) in kept.into_iter().zip(parts).filter(|(to, _)| !to.is_empty()) {
        call.copy(&output.region().slice(to), &whole.region().slice(from.clone())).await?;
    }
    Ok(output)
}

/// The tensors of those `sources` that are not absent, in that order. Ours goes to `destinations`.
pub fn neighbor_allgather(
    tensor: Tensor,
    sources: Vec<Rank>,
    destinations: Vec<Rank>,
) -> Operation {
    let edges = [sources[..].into(), destinations[..].into()];
    Operation::new(Signature::new(Kind::NeighborAllgather, Some(&tensor)), |call| async move {
        let unit = |ranks: &[Rank]| ranks.iter().map(|&rank| (rank, 1.0)).collect();
        let mut edges = Weights::default();
        (edges.sources, edges.destinations) = (unit(&sources), unit(&destinations));
        edges.checked_own(&call, &Nodes::ranks(&call))?;
        let own = sources.iter().position(|&peer| peer == call.rank());
        let (count, counts) = (row_count(&tensor), call.allocate(sources.len() * COUNT)?);
        let count_of = |index| counts.slice(index * COUNT..(index + 1) * COUNT);
        counts.zero();
        own.into_iter().for_each(|index| count_of(index).copy_from(&count));
        let counting = edges.copy_round(&call, &count, |at| Some(count_of(at)), Next::Anything);
        let layout = match counting.await {
            Ok(_) => lay_out(&call, &tensor, &counts.to_vec()).await,
            Err(fault) => Err(fault),
        };
        // A rank that has failed still serves its other destinations.
        let target = |index: usize| {
            layout.as_ref().ok().map(|(output, parts)| output.region().slice(parts[index].clone()))
        };
        let dropped = edges.copy_round(&call, tensor.region(), target, Next::Anything).await;
        let ((output, parts), dropped) = (layout?, dropped?);
        if let Some(index) = own {
            call.copy(&output.region().slice(parts[index].clone()), tensor.region()).await?;
        }
        if dropped.is_empty() {
            return Ok(Some(output));
        }
        let gone = sources.iter().enumerate().filter(|at| dropped.contains(at.1));
        gone.for_each(|at| count_of(at.0).zero());
        compacted(&call, &output, &parts, &counts.to_vec()).await.map(Some)
    })
    .on_edges(edges)
}
