package p2p

import (
	"math/bits"
	"slices"

	"github.com/tutti/tutti/internal/list"
)

// A key is a context, and in it a tag or the number of a rendezvous.
type key struct{ context, id uint64 }

// A table finds the oldest transfer with a key. A Go map would need a queue for each key, and take half as long as
// all the rest of a short message.
type table struct {
	buckets []list.List[Transfer] // a power of two of them, and at least count
	count   int
}

func (tb *table) bucket(k key) *list.List[Transfer] {
	hi, lo := bits.Mul64(k.context^k.id, 0x9e3779b97f4a7c15)
	return &tb.buckets[(hi^lo)&uint64(len(tb.buckets)-1)]
}

// find returns nil if there is none.
func (tb *table) find(k key) *Transfer {
	if tb.count == 0 {
		return nil
	}
	t := tb.bucket(k).First()
	for t != nil && t.key != k {
		t = t.slot.Next()
	}
	return t
}

func (tb *table) has(k key) bool { return tb.count > 0 && tb.find(k) != nil }

// countOf returns how many transfers have a key.
func (tb *table) countOf(k key) (n int) {
	for t := tb.find(k); t != nil; t = t.slot.Next() {
		if t.key == k {
			n++
		}
	}
	return n
}

// add makes t, which is in no table, the newest with a key.
func (tb *table) add(k key, t *Transfer) {
	if tb.count++; tb.count > len(tb.buckets) {
		tb.grow()
	}
	t.table, t.key = tb, k
	tb.bucket(k).Push(&t.slot, t)
}

// putBack adds a message in front of those that have arrived after it.
func (tb *table) putBack(k key, t *Transfer) {
	var front []*Transfer
	for o := tb.find(k); o != nil && (o.key != k || o.arrival < t.arrival); o = o.slot.Next() {
		front = append(front, o)
	}
	tb.add(k, t)
	b := tb.bucket(k)
	for _, o := range slices.Backward(append(front, t)) {
		b.Remove(&o.slot)
		b.PushFront(&o.slot, o)
	}
}

func (tb *table) grow() {
	old := tb.buckets
	tb.buckets = make([]list.List[Transfer], max(4*len(old), 4))
	for i := range old {
		for t := range old[i].All {
			tb.bucket(t.key).Push(&t.slot, t)
		}
	}
}

// unlist takes t out of its table, if it is in one.
func (t *Transfer) unlist() {
	if tb := t.table; tb != nil {
		tb.bucket(t.key).Remove(&t.slot)
		tb.count--
		t.table = nil
	}
}
