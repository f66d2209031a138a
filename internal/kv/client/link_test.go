package client

import (
	"slices"
	"testing"

	"github.com/tutti/tutti/internal/kv/protocol"
	"github.com/tutti/tutti/internal/kv/shard"
)

func TestAnUrgentRequestOvertakesAllButTheBlockThatIsBeingSent(t *testing.T) {
	var b batch
	l, block := newLink(nil, 0), make([]byte, shard.BlockBytes)
	post := func(priorities ...int) {
		for _, priority := range priorities {
			b.post(l, &request{Message: protocol.Message{Data: block}, priority: priority})
		}
	}
	post(0, 0, 0)
	sent := l.take(nil)
	post(1, -1, 1)
	for len(l.queue) > 0 {
		sent = l.take(sent)
	}
	var order []uint64
	for _, m := range sent {
		order = append(order, m.ID)
	}
	if want := []uint64{1, 4, 6, 2, 3, 5}; !slices.Equal(order, want) {
		t.Errorf("the requests go in the order %v, want %v", order, want)
	}
}
