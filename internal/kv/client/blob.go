package client

import (
	"bytes"
	"cmp"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/tutti/tutti/internal/comm"
	"github.com/tutti/tutti/internal/job/wire"
	"github.com/tutti/tutti/internal/kv/shard"
)

// MaxBlob is the length of the longest blob.
const MaxBlob = 32 << 10

// This fails to compile if a blob and its name outgrow a note.
const _ = uint(comm.MaxPost - MaxBlob - 2*shard.MaxKey)

// Blobs go from worker to worker as notes on the store's communicator, so they need no server and outlive
// any. A note's first byte says what it is.
const (
	noteBlob  = iota // then a name and the blob
	noteLeft         // a worker has closed the store
	noteSaved        // then the number of a call of Checkpoint, and why it has failed
)

// remindAfter is how long WaitFor waits before it says so in the log.
const remindAfter = 30 * time.Second

// A noteState is what the notes so far have said.
type noteState struct {
	mu    sync.Mutex
	read  int
	blobs map[string][]byte
	saved map[int]string
	left  int
}

// catchUp reads the new notes, and returns a channel that is closed at the next. The caller holds mu.
func (n *noteState) catchUp(c *comm.Comm) <-chan struct{} {
	if n.blobs == nil {
		n.blobs, n.saved = map[string][]byte{}, map[int]string{}
	}
	notes, changed := c.Posted()
	for _, note := range notes[n.read:] {
		if note[0] == noteLeft {
			n.left++
			continue
		} else if note[0] == noteSaved {
			n.saved[int(binary.LittleEndian.Uint64(note[1:]))] = string(note[9:])
			continue
		}
		r := wire.NewReader(note[1:])
		name, blob := r.Text(shard.MaxKey), r.Bytes(MaxBlob)
		if _, taken := n.blobs[name]; !taken && r.End() == nil {
			n.blobs[name] = blob
		}
	}
	n.read = len(notes)
	return changed
}

func (s *Store) checkBlobCall(ctx context.Context, name string) error {
	if err := shard.CheckName(name); err != nil {
		return err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.usable(ctx)
}

// Publish waits for nobody.
func (s *Store) Publish(ctx context.Context, name string, blob []byte) (err error) {
	defer func() { err = inCall(naming("Publish", name), err) }()
	if err := s.checkBlobCall(ctx, name); err != nil {
		return err
	} else if len(blob) > MaxBlob {
		return fmt.Errorf("%d bytes are over the limit of %d; Init a key of uint8 instead", len(blob), MaxBlob)
	}
	s.notes.mu.Lock()
	defer s.notes.mu.Unlock()
	s.notes.catchUp(s.comm)
	if old, taken := s.notes.blobs[name]; !taken {
		s.comm.Post(wire.Message{noteBlob}.Text(name, shard.MaxKey).Bytes(blob))
	} else if !bytes.Equal(old, blob) {
		return errors.New("another blob has this name already")
	}
	return nil
}

// WaitFor ends with an error once the blob may never come. That leaves the store as it is.
func (s *Store) WaitFor(ctx context.Context, name string) (_ []byte, err error) {
	defer func() { err = inCall(naming("WaitFor", name), err) }()
	// A blob that is there needs no time.
	if err := s.checkBlobCall(ctx, name); err != nil && (ctx == nil || err != ctx.Err()) {
		return nil, err
	}
	defer time.AfterFunc(remindAfter, func() {
		s.log.Warn(fmt.Sprintf("tutti: rank %d has waited %v for a worker to publish %q", s.comm.Rank(), remindAfter, name))
	}).Stop()
	var blob []byte
	err = s.awaitNotes(ctx, func(n *noteState) (found bool, _ error) {
		if blob, found = n.blobs[name]; !found && n.left > 0 && n.left == s.comm.Size()-1 {
			return false, errors.New("all other workers have closed the store without publishing it")
		}
		return found, nil
	})
	return slices.Clone(blob), err
}

// awaitNotes waits until look finds something, or has an error.
func (s *Store) awaitNotes(ctx context.Context, look func(*noteState) (found bool, err error)) (err error) {
	for {
		s.notes.mu.Lock()
		changed := s.notes.catchUp(s.comm)
		found, never := look(&s.notes)
		s.notes.mu.Unlock()
		if found {
			return nil
		} else if err = cmp.Or(err, never); err != nil {
			return err
		}
		select {
		case <-changed:
		case <-ctx.Done():
			err = ctx.Err()
		case <-s.life.Done():
			err = context.Cause(s.life)
		case <-s.comm.Failed():
			err = s.comm.Err()
		}
	}
}

// postSaved tells the other workers what has become of a checkpoint.
func (s *Store) postSaved(number int, err error) {
	note := binary.LittleEndian.AppendUint64([]byte{noteSaved}, uint64(number))
	if err != nil {
		note = fmt.Appendf(note, "%.4096v", err)
	}
	s.comm.Post(note)
}
