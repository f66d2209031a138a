package shard

import (
	"github.com/tutti/tutti/internal/elem"
	"github.com/tutti/tutti/internal/kv/codec"
)

// SetResidual takes over a worker's residual.
func (b *Block) SetResidual(rank int, residual []byte) {
	b.Residuals = append(b.Residuals, make([][]byte, max(rank+1-len(b.Residuals), 0))...)
	b.Residuals[rank] = residual
}

// Residual returns a worker's residual, which is zeros if it has none.
func (b *Block) Residual(rank int) []byte {
	if rank < len(b.Residuals) && b.Residuals[rank] != nil {
		return b.Residuals[rank]
	}
	return make([]byte, len(b.Value))
}

// DealResiduals gives the residuals that a checkpoint has restored to so many workers, who may be fewer than had them.
// Without compression they are dropped.
func (k *Key) DealResiduals(workers int, c codec.Codec) {
	for _, b := range k.Blocks {
		if k.Codec(c).Kind == codec.None {
			b.Residuals = nil
		}
		for rank := workers; rank < len(b.Residuals); rank++ {
			sum := make([]byte, len(b.Value))
			Sum(sum, elem.Float32, codec.Codec{}, b.Residual(rank%workers), b.Residual(rank))
			b.Residuals[rank%workers] = sum
		}
		b.Residuals = b.Residuals[:min(workers, len(b.Residuals))]
	}
}
