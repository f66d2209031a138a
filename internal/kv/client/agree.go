package client

import (
	"context"
	"errors"
	"fmt"
	"hash/fnv"
	"math"
	"slices"
	"strings"

	"github.com/tutti/tutti"
	"github.com/tutti/tutti/internal/bridge"
	"github.com/tutti/tutti/internal/buffer"
	"github.com/tutti/tutti/internal/fault"
)

// agree returns a mismatch unless all workers have the same texts. It also reports whether they have the
// same extra.
func (s *Store) agree(ctx context.Context, what string, extra uint64, texts ...string) (same bool, err error) {
	hash := fnv.New64a()
	for _, text := range texts {
		fmt.Fprint(hash, len(text), text)
	}
	all := make([][2]uint64, s.comm.Size())
	if err := s.allGather(ctx, buffer.Raw(all), buffer.Raw([]uint64{hash.Sum64(), extra}), nil); err != nil {
		return false, err
	}
	other := slices.IndexFunc(all, func(words [2]uint64) bool { return words[0] != all[0][0] })
	if other < 0 {
		return len(slices.Compact(all)) == 1, nil
	}
	var told [2][]string
	for i, rank := range []int{0, other} {
		text, err := s.comm.BroadcastBytes(ctx, []byte(strings.Join(texts, "\xff")), rank)
		if err != nil {
			return false, err
		}
		told[i] = append(strings.Split(string(text), "\xff"), "no more")
	}
	for len(told[0]) > 1 && len(told[1]) > 1 && told[0][0] == told[1][0] {
		told[0], told[1] = told[0][1:], told[1][1:]
	}
	return false, fault.Mismatch(what, 0, told[0][0], other, told[1][0])
}

// allGather gathers bytes: as many from each worker, or as counts says.
func (s *Store) allGather(ctx context.Context, dst, src []byte, counts []int) error {
	c := bridge.Comm(s.comm)
	if counts == nil {
		return c.AllGather(ctx, tutti.Of(dst), tutti.Of(src))
	}
	return c.AllGatherV(ctx, tutti.Of(dst), tutti.Of(src), counts)
}

// share returns the error of one worker on all, as a refusal.
func (s *Store) share(ctx context.Context, rank int, own error) error {
	var text []byte
	if own != nil {
		text = []byte(own.Error())
	}
	switch text, err := s.comm.BroadcastBytes(ctx, text, rank); {
	case err != nil || len(text) == 0:
		return err
	case rank == s.comm.Rank():
		return refusal{own}
	default:
		return refusal{errors.New(string(text))}
	}
}

// anyError returns the error of the lowest worker that has one, on all, as a refusal.
func (s *Store) anyError(ctx context.Context, own error) error {
	lowest := []int{math.MaxInt}
	if own != nil {
		lowest[0] = s.comm.Rank()
	}
	if err := bridge.Comm(s.comm).AllReduce(ctx, tutti.Of(lowest), tutti.Of(lowest), tutti.Min); err != nil || lowest[0] == math.MaxInt {
		return err
	}
	return s.share(ctx, lowest[0], own)
}
