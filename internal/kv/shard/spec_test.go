package shard

import (
	"slices"
	"testing"

	"pgregory.net/rapid"

	"github.com/tutti/tutti/internal/elem"
	"github.com/tutti/tutti/internal/kv/codec"
)

func TestBlocksCoverAValueAndAreDealtOutEvenly(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		spec := Spec{
			Key: rapid.String().Draw(t, "key"), Len: rapid.IntRange(0, 1<<26).Draw(t, "len"),
			Type: Type(rapid.SampledFrom([]elem.Type{elem.Uint8, elem.Float32, elem.Float64}).Draw(t, "type")),
		}
		servers := rapid.IntRange(1, 70).Draw(t, "servers")
		at, blocks, loads := 0, make([]int, servers), make([]int, servers)
		for _, span := range spec.Spans(servers) {
			if span.From != at || span.Block != blocks[span.Server] || span.Len()*spec.Elem().Size() > BlockBytes || at%codec.Group != 0 && span.Len() > 0 {
				t.Fatalf("after element %d comes %+v", at, span)
			}
			at, blocks[span.Server], loads[span.Server] = span.To, span.Block+1, loads[span.Server]+span.Len()
		}
		large := spec.Len*spec.Elem().Size() > BlockBytes
		if at != spec.Len || large && slices.Max(loads)-slices.Min(loads) > (blocks[0]+1)*codec.Group {
			t.Fatalf("the servers have %v of %d elements", loads, spec.Len)
		}
	})
}

func TestConsecutiveIDsAreSpreadEvenly(t *testing.T) {
	rows := make([]int, 7)
	for id := range uint64(70_000) {
		rows[ServerOf(id<<8, len(rows))]++
	}
	if slices.Min(rows) < 9600 || slices.Max(rows) > 10_400 {
		t.Errorf("the servers have %v rows", rows)
	}
}
