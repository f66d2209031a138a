package shard

import "slices"

// A pin keeps a block as it was, for a checkpoint that is being written.
type pin struct {
	Block
	copied bool
}

// Pin has Unpin return the block as it is now. It copies nothing until the block changes.
func (b *Block) Pin() {
	b.pin = &pin{Block: *b}
	b.pin.Residuals = slices.Clone(b.Residuals)
}

// Unpin returns the block as it was pinned, until its next change.
func (b *Block) Unpin() *Block {
	was := &b.pin.Block
	b.pin = nil
	return was
}

// Touch must come before a change of Value or State.
func (b *Block) Touch() {
	if p := b.pin; p != nil && !p.copied {
		p.Value, p.State, p.copied = slices.Clone(p.Value), slices.Clone(p.State), true
	}
}
