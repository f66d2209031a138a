package protocol

import (
	"context"
	"errors"
	"fmt"
	"log/slog"

	"github.com/tutti/tutti/internal/buffer"
	"github.com/tutti/tutti/internal/comm"
	"github.com/tutti/tutti/internal/elem"
	"github.com/tutti/tutti/internal/fault"
	"github.com/tutti/tutti/internal/job"
)

// A Pair is one end of the job of a server, its rank 0, and a worker. One goroutine may send while another
// receives; Abort ends both.
type Pair struct {
	comm *comm.Comm
	peer int

	heads  []Head
	sends  []comm.Message
	next   [1]Head
	wanted []comm.Message
}

func joinPair(ctx context.Context, config job.Config) (*Pair, error) {
	config.Size, config.Reproducible = 2, false
	config.Algorithm, config.Copy, config.Trace, config.Metrics = "", "", "", ""
	config.Log = slog.New(warnOnce{config.Log.With("job", "a parameter server and one worker").Handler()})
	c, err := comm.Join(ctx, config)
	if err != nil {
		return nil, err
	}
	c.Idle()
	c.Failed() // so that the other end's exit fails it at once
	return &Pair{comm: c, peer: 1 - config.Rank}, nil
}

func (p *Pair) list(list []comm.Message, bodies ...[]byte) []comm.Message {
	for _, b := range bodies {
		if len(b) > 0 {
			list = append(list, comm.Message{Buf: buffer.Of(b, elem.Uint8), Peer: p.peer})
		}
	}
	return list
}

// Send sends messages, and returns when their bodies are free.
func (p *Pair) Send(messages ...Message) error {
	p.heads, p.sends = append(p.heads[:0], make([]Head, len(messages))...), p.sends[:0]
	for i, m := range messages {
		p.heads[i] = m.Head
		p.heads[i].Sizes = [2]uint32{uint32(len(m.Data)), uint32(len(m.IDs))}
		p.sends = p.list(p.sends, buffer.Raw(p.heads[i:i+1]), m.Data, m.IDs)
	}
	defer clear(p.sends)
	return cause(p.comm.Exchange(context.Background(), nil, p.sends))
}

// Next waits for the head of the next message. Its bodies must be read before the one after it.
func (p *Pair) Next() (Head, error) {
	err := p.Read(buffer.Raw(p.next[:]))
	if h := p.next[0]; err == nil && max(h.Sizes[0], h.Sizes[1]) > MaxBody {
		err = fmt.Errorf("sent a message of %d bytes", h.Sizes)
	}
	return p.next[0], err
}

// Read fills bodies, which have the sizes in the head.
func (p *Pair) Read(bodies ...[]byte) error {
	p.wanted = p.list(p.wanted[:0], bodies...)
	defer clear(p.wanted)
	return cause(p.comm.Exchange(context.Background(), p.wanted, nil))
}

// cause returns what became of the other end, such as "exited". Its rank in the pair would only mislead.
func cause(err error) error {
	if peer, ok := errors.AsType[*fault.PeerError](err); ok {
		return errors.New(peer.Err.Error())
	}
	return err
}

// Failed returns a channel that is closed when the pair fails, and Err says why.
func (p *Pair) Failed() <-chan struct{} { return p.comm.Failed() }

// Err returns why the pair has failed, or nil.
func (p *Pair) Err() error { return cause(p.comm.Err()) }

// Transport names what the pair talks over.
func (p *Pair) Transport() string { return p.comm.Transport() }

// Abort fails the pair at both ends.
func (p *Pair) Abort(cause error) { p.comm.Abort(cause) }

// Close frees the pair. Every request that mattered has had its answer, so a failure is of no interest.
func (p *Pair) Close() { _ = p.comm.Close() }
