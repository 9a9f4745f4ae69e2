//! An ordinary decoder-only transformer. Nothing here is distributed.

use candle_core::{D, Device, Module, Result, Tensor};
use candle_nn::{
    Embedding, Init, Linear, VarBuilder, embedding, linear, linear_no_bias, loss, ops,
};

pub const CONTEXT: usize = 64;
const WIDTH: usize = 96;
const HEADS: usize = 4;
const LAYERS: usize = 2;

pub struct Transformer {
    symbols: Embedding,
    positions: Tensor,
    blocks: Vec<Block>,
    output: Linear,
    /// Is added to the attention scores. It is minus infinity where a position would see a later
    /// one.
    mask: Tensor,
}

struct Block {
    attention: [Linear; 2],
    perceptron: [Linear; 2],
}

impl Transformer {
    pub fn new(symbols: usize, variables: &VarBuilder<'_>) -> Result<Self> {
        let block = |index| {
            let variables = variables.pp(format!("block{index}"));
            let layer =
                |name, from, to| linear_no_bias(from * WIDTH, to * WIDTH, variables.pp(name));
            Ok(Block {
                attention: [layer("qkv", 1, 3)?, layer("mix", 1, 1)?],
                perceptron: [layer("up", 1, 4)?, layer("down", 4, 1)?],
            })
        };
        let hidden = |at: usize| if at % CONTEXT > at / CONTEXT { f32::NEG_INFINITY } else { 0.0 };
        let normal = Init::Randn { mean: 0.0, stdev: 1.0 };
        Ok(Self {
            symbols: embedding(symbols, WIDTH, variables.pp("symbols"))?,
            positions: variables.get_with_hints((CONTEXT, WIDTH), "positions", normal)?,
            blocks: (0..LAYERS).map(block).collect::<Result<_>>()?,
            output: linear(WIDTH, symbols, variables.pp("output"))?,
            mask: Tensor::from_iter((0..CONTEXT * CONTEXT).map(hidden), &Device::Cpu)?
                .reshape((CONTEXT, CONTEXT))?,
        })
    }

    /// Returns the mean loss of predicting each symbol from the symbols before it. Each window has
    /// `CONTEXT + 1` symbols.
    pub fn loss(&self, windows: &[&[u32]]) -> Result<Tensor> {
        let windows =
            Tensor::from_vec(windows.concat(), (windows.len(), CONTEXT + 1), &Device::Cpu)?;
        let [inputs, targets] = [0, 1].map(|start| windows.narrow(1, start, CONTEXT)?.contiguous());
        let mut x = self.symbols.forward(&inputs?)?.broadcast_add(&self.positions)?;
        for Block { attention, perceptron: [up, down] } in &self.blocks {
            x = (&x + self.attend(&normalised(&x)?, attention)?)?;
            x = (&x + normalised(&x)?.apply(up)?.relu()?.apply(down)?)?;
        }
        loss::cross_entropy(
            &normalised(&x)?.apply(&self.output)?.flatten_to(1)?,
            &targets?.flatten_all()?,
        )
    }

    fn attend(&self, x: &Tensor, [qkv, mix]: &[Linear; 2]) -> Result<Tensor> {
        let qkv =
            x.apply(qkv)?.reshape(((), CONTEXT, 3 * HEADS, WIDTH / HEADS))?.transpose(1, 2)?;
        let [q, k, v] = [0, 1, 2].map(|part| qkv.narrow(1, part * HEADS, HEADS)?.contiguous());
        let scores = (q?.matmul(&k?.t()?)? / ((WIDTH / HEADS) as f64).sqrt())?;
        let weights = ops::softmax(&scores.broadcast_add(&self.mask)?, D::Minus1)?;
        weights.matmul(&v?)?.transpose(1, 2)?.reshape(x.shape())?.apply(mix)
    }
}

fn normalised(x: &Tensor) -> Result<Tensor> {
    x.broadcast_div(&(x.sqr()?.mean_keepdim(D::Minus1)? + 1e-5)?.sqrt()?)
}
