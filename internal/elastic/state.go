package elastic

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"slices"

	"github.com/tutti/tutti/internal/buffer"
	"github.com/tutti/tutti/internal/comm"
	"github.com/tutti/tutti/internal/elem"
	"github.com/tutti/tutti/internal/plan"
)

// A State is all that a newcomer needs from the members.
type State interface {
	// Save writes it. An error of w must be returned.
	Save(w io.Writer) error

	// Load replaces it by what another member's Save has written. After an error of r it is called again.
	Load(r io.Reader) error
}

// An AtomicState is one whose Load changes nothing if r fails. A first member can then still stand in for rank 0.
type AtomicState interface {
	State
	Atomic()
}

// What a member has. The best that any has goes to the others.
const (
	noState      uint8 = iota // it is a newcomer, or a Load was cut short
	initialState              // its own, from before the job
	presentState
)

var errNoState = errors.New("tutti: all members that had the job's state are lost")

// share is the transaction that gives all members the present state. It is the first of each epoch.
func (r *Run) share(ctx context.Context, have uint8) error {
	r.setVoters()
	return r.Do(ctx, func(c *comm.Comm) error {
		all := make([]uint8, c.Size())
		all[c.Rank()] = have
		if err := call(ctx, c, plan.Request{Operation: plan.AllReduce, Op: elem.Max}, buffer.Of(all, elem.Uint8)); err != nil {
			return err
		}
		source := slices.Index(all, slices.Max(all))
		if all[source] == noState {
			return errNoState
		}
		if all[source] = presentState; c.Rank() == source {
			have = presentState
		}
		if slices.Min(all) == presentState {
			return nil
		}

		color := -1
		if c.Rank() == source || have != presentState {
			color = 0
		}
		part, err := c.Split(ctx, color, -int(have))
		if part == nil {
			return err
		}
		defer part.Close()              // after a failure, c's says as much
		ctx, stop := c.WhileUsable(ctx) // a rank whose Split has failed never comes
		defer stop()
		s := &stream{ctx: ctx, comm: part}
		if c.Rank() == source {
			err = s.save(r.state)
		} else {
			if _, atomic := r.state.(AtomicState); !atomic {
				have = noState
			}
			if err = s.load(r.state); err == nil {
				have = presentState
			}
		}
		if err != nil {
			c.Abort(err)
			part.Abort(err)
		}
		return err
	})
}

// maxChunk bounds what a reader has to set aside if it reads in smaller parts than were written.
const maxChunk = 16 << 20

// A stream carries bytes from rank 0 of a communicator to the others, in chunks with their lengths before them. An empty
// one ends it. Where both ends use the same lengths, the bytes go straight from the writer's memory to the reader's.
type stream struct {
	ctx    context.Context
	comm   *comm.Comm
	unread bytes.Reader
	ended  bool
	err    error // of the communicator
}

func (s *stream) save(state State) error {
	if err := state.Save(s); err != nil {
		return cmp.Or(s.err, fmt.Errorf("tutti: saving the state for a newcomer: %w", err))
	}
	s.length(0)
	return s.err
}

func (s *stream) load(state State) error {
	if err := state.Load(s); err != nil {
		return cmp.Or(s.err, fmt.Errorf("tutti: loading the job's state: %w", err))
	}
	_, err := io.Copy(io.Discard, s)
	return err
}

func (s *stream) broadcast(buf buffer.View) {
	if s.err == nil {
		s.err = call(s.ctx, s.comm, plan.Request{Operation: plan.Broadcast}, buf)
	}
}

// length returns rank 0's n.
func (s *stream) length(n int) int {
	word := []int{n}
	s.broadcast(buffer.Of(word, elem.Int64))
	return min(word[0], maxChunk)
}

func (s *stream) Write(p []byte) (int, error) {
	for chunk := range slices.Chunk(p, maxChunk) {
		s.length(len(chunk))
		if s.broadcast(buffer.Of(chunk, elem.Uint8)); s.err != nil {
			return 0, s.err
		}
	}
	return len(p), nil
}

func (s *stream) Read(p []byte) (int, error) {
	if s.unread.Len() > 0 || len(p) == 0 {
		n, _ := s.unread.Read(p) // which can only be at its end
		return n, nil
	}
	n := 0
	if !s.ended {
		n = s.length(0)
	}
	if s.ended = n == 0; s.ended || s.err != nil {
		return 0, cmp.Or(s.err, io.EOF)
	}
	chunk := p[:min(n, len(p))]
	if n > len(p) {
		chunk = make([]byte, n)
	}
	if s.broadcast(buffer.Of(chunk, elem.Uint8)); s.err != nil {
		return 0, s.err
	}
	if n > len(p) {
		s.unread.Reset(chunk)
		return s.unread.Read(p)
	}
	return n, nil
}
