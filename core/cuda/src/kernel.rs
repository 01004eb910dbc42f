//! The kernels of `../kernels`, and the plans that tell them what to do.

use std::collections::HashMap;

use bluefog_tensor::{Alias, Codec, DType, Region, factored};

use crate::driver::{Current, Function, Module, Result};

const MODULES: [&str; 2] =
    [include_str!("../kernels/mix.ptx"), include_str!("../kernels/codecs.ptx")];
/// The threads of a block, and the bytes that it handles, unless a kernel needs others.
const THREADS: u32 = 256;
const TILE: usize = 16384;

/// All are loaded at once, since loading may wait for a NCCL kernel that waits for a peer.
pub(crate) struct Kernels {
    functions: HashMap<&'static str, Function>,
    _modules: Vec<Module>,
}

impl Kernels {
    pub fn load(current: &Current) -> Result<Self> {
        let (mut functions, mut modules) = (HashMap::new(), Vec::new());
        for ptx in MODULES {
            let module = current.load(ptx)?;
            for (name, _) in ptx.split(".entry ").skip(1).filter_map(|it| it.split_once('(')) {
                functions.insert(name, current.function(&module, name)?);
            }
            modules.push(module);
        }
        Ok(Self { functions, _modules: modules })
    }

    pub fn of(&self, plan: &Plan) -> Function {
        self.functions[&*plan.kernel]
    }
}

/// One launch, however many terms there are and however their bytes are scattered.
pub(crate) struct Plan {
    kernel: String,
    /// The `Plan` of `plan.cuh`, with its weights and runs.
    pub words: Vec<u64>,
    threads: u32,
    tiles: usize,
    _operands: Vec<Region>,
}

/// The places in `Plan::words` of the fields of `plan.cuh`.
const RUNS: usize = 2;
const TILE_LEN: usize = 3;
const SEED: usize = 4;

impl Plan {
    /// Written over the first word of a sum, this makes the output a copy of its substitute.
    pub const VOID: [u8; 8] = 1u64.to_ne_bytes();

    fn new(kernel: String, tile: usize, setting: f64, weights: Vec<f64>) -> Self {
        let mut words = vec![0, weights.len() as u64, 0, tile as u64, 0, setting.to_bits()];
        words.extend(weights.into_iter().map(f64::to_bits));
        Self { kernel, words, threads: THREADS, tiles: 0, _operands: Vec::new() }
    }

    /// `addresses` are those of the values, the base and the terms.
    fn add_run(&mut self, len: usize, addresses: impl Iterator<Item = *mut u8>) {
        self.words.extend([self.tiles as u64, len as u64]);
        self.words.extend(addresses.map(|address| address as u64));
        self.words[RUNS] += 1;
        self.tiles += len.div_ceil(self.words[TILE_LEN] as usize);
    }

    /// As [`bluefog_tensor::mix()`]. There must be a term.
    pub fn mix(
        dtype: DType,
        terms: Vec<(Region, f64)>,
        substitute: Region,
        output: Region,
    ) -> Self {
        use DType::*;
        let kernel = match dtype {
            Float16 => "mix_f16".into(),
            BFloat16 => "mix_bf16".into(),
            _ if dtype.is_float() => format!("mix_f{}", 8 * dtype.alignment()),
            _ => format!("mix_u{}", 8 * dtype.size()),
        };
        let (scale, weights) = factored(terms.iter().map(|term| term.1));
        let mut plan = Self::new(kernel, TILE, scale, weights.collect());
        let (mut offset, total) = (0, output.len());
        let operands: Vec<_> =
            [output, substitute].into_iter().chain(terms.into_iter().map(|it| it.0)).collect();
        while offset < total {
            let runs = operands.iter().map(|operand| operand.run_at(offset));
            let len = runs.clone().fold(usize::MAX, |len, run| len.min(run.1));
            plan.add_run(len, runs.map(|run| run.0));
            offset += len;
        }
        Self { _operands: operands, ..plan }
    }

    /// Copies bytes of any type, as the widest integers that all runs are made of.
    pub fn copy(source: Region, substitute: Region, target: Region) -> Self {
        let runs = [&source, &substitute, &target].into_iter().flat_map(Region::runs);
        let bits = runs.fold(8, |bits, (address, len)| bits | address as usize | len);
        let integers = [DType::UInt8, DType::UInt16, DType::UInt32, DType::UInt64];
        Self::mix(integers[bits.trailing_zeros() as usize], vec![(source, 1.0)], substitute, target)
    }

    /// As [`Codec::encode`]. `width` is what [`Codec::check`] has given.
    pub fn encode(codec: Codec, width: usize, values: Region, message: Region, seed: u64) -> Self {
        let (threads, pieces) = match codec {
            Codec::TopK { .. } => (1024, 1),
            Codec::Quantized { .. } => (THREADS, 1),
            Codec::Sign { .. } => (THREADS, THREADS as usize),
            // A thread for each row.
            Codec::FourBits => (THREADS, 16),
            Codec::BFloat16 | Codec::Float16 => (THREADS, 4),
        };
        let tile = pieces * codec.longest_piece() * width;
        let mut plan =
            Self::coding("encode", tile, codec, width, values, vec![(message, 1.0)], None);
        (plan.threads, plan.words[SEED]) = (threads, seed);
        plan
    }

    /// As [`Codec::add`].
    pub fn add(
        codec: Codec,
        width: usize,
        target: Region,
        terms: Vec<(Region, f64)>,
        base: Option<Region>,
    ) -> Self {
        Self::coding("add", TILE / 4, codec, width, target, terms, base)
    }

    /// No message may be scattered.
    fn coding(
        verb: &str,
        tile: usize,
        codec: Codec,
        width: usize,
        values: Region,
        terms: Vec<(Region, f64)>,
        base: Option<Region>,
    ) -> Self {
        let (name, setting) = match codec {
            Codec::BFloat16 => ("bfloat16", 0.0),
            Codec::Float16 => ("float16", 0.0),
            Codec::Sign { block } => ("sign", block.into()),
            Codec::FourBits => ("four_bits", 0.0),
            Codec::Quantized { levels } => ("quantized", levels.into()),
            Codec::TopK { fraction } => ("top_k", fraction),
        };
        let (messages, weights): (Vec<_>, _) = terms.into_iter().unzip();
        let mut plan = Self::new(format!("{verb}_{name}_f{}", 8 * width), tile, setting, weights);
        let mut offset = 0;
        for (address, len) in values.runs() {
            let part = |message: &Region| message.run_at(offset).0;
            let base = base.as_ref().map_or(std::ptr::null_mut(), part);
            plan.add_run(len, [address, base].into_iter().chain(messages.iter().map(part)));
            offset += codec.run_len(len / width, width);
        }
        plan._operands = [values].into_iter().chain(base).chain(messages).collect();
        plan
    }

    /// Copies each source to its target. It needs no substitute, since it follows no transfer.
    pub fn pack(sources: Vec<Region>, targets: Vec<Region>) -> Self {
        let target = Region::concat(targets);
        Self::copy(Region::concat(sources), target.share(), target)
    }

    /// The blocks, and the threads of each; `None` if there is nothing to do.
    pub fn grid(&self) -> Option<[u32; 2]> {
        (self.tiles > 0).then_some([self.tiles as u32, self.threads])
    }
}
