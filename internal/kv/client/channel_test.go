package client

import (
	"container/heap"
	"slices"
	"testing"
)

func TestUrgentRequestsGoFirstAndOthersInTurn(t *testing.T) {
	var q queue
	for i, priority := range []int{0, 0, 1, -1, 1} {
		r := &request{priority: priority}
		r.ID = uint64(i)
		heap.Push(&q, r)
	}
	var order []uint64
	for len(q) > 0 {
		order = append(order, heap.Pop(&q).(*request).ID)
	}
	if want := []uint64{2, 4, 0, 1, 3}; !slices.Equal(order, want) {
		t.Errorf("the requests go in the order %v, want %v", order, want)
	}
}
