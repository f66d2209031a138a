package shared

import (
	"errors"
	"slices"
	"testing"
)

type dropLog []uint64

func (d *dropLog) Drop(id uint64) { *d = append(*d, id) }

// mapAsPeer maps the present file of a segment again.
func mapAsPeer(t *testing.T, s *Segment) []byte {
	mem, err := Map(s.File().FD)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = Unmap(mem) })
	return mem
}

func TestRenewKeepsOnlyWhatPinnedWindowsBring(t *testing.T) {
	for _, size := range []int{10, HugePage + 1} {
		mem := alloc(t, size)
		copy(mem, "0123456789")
		var drops dropLog
		s := Hold(mem)
		s.Watch(&drops)
		first, peer, reader, writer := s.ID(), mapAsPeer(t, s), PinOf(mem), PinOf(mem[2:4])
		if errors.Join(s.Renew(), s.Renew()) != nil || s.ID() == first || string(peer[:10]) != "0123456789" {
			t.Fatalf("a held segment was not renewed, or its old file now holds %q", peer[:10])
		}
		if copy(peer, "abcdefghij"); string(mem[:10]) != "0123456789" {
			t.Errorf("a write to the old file has made the segment %q", mem[:10])
		}
		if writer.Collect(mem[2:4]); string(mem[:10]) != "01cd456789" {
			t.Errorf("after Collect the segment holds %q", mem[:10])
		}
		writer.Release()
		if writer.Release(); len(drops) != 0 {
			t.Error("the old file has gone before its last pin")
		}
		if reader.Release(); !slices.Equal(drops, dropLog{first}) {
			t.Errorf("dropped %v, want %d", drops, first)
		}
		if s.Release(); Free(mem) != nil || s.Renew() != nil {
			t.Error("the segment could not be freed, or renewing it then was an error")
		}
	}
}

// pauseLog is a User that notes which file the segment has at each of its calls.
type pauseLog struct {
	segment *Segment
	ids     []uint64
}

func (p *pauseLog) Pause(s *Segment) { p.segment, p.ids = s, append(p.ids, s.ID()) }
func (p *pauseLog) Resume()          { p.ids = append(p.ids, p.segment.ID()) }

func TestRenewPausesTheUsers(t *testing.T) {
	mem := alloc(t, 10)
	defer Free(mem)
	s, stays, leaves := Find(mem), new(pauseLog), new(pauseLog)
	AddUser(stays)
	defer RemoveUser(stays)
	AddUser(leaves)
	RemoveUser(leaves)
	old := s.ID()
	if err := s.Renew(); err != nil || !slices.Equal(stays.ids, []uint64{old, s.ID()}) || leaves.ids != nil {
		t.Errorf("the users saw the files %v and %v, and the error is %v", stays.ids, leaves.ids, err)
	}
}
