package server

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"sync"

	"github.com/tutti/tutti/internal/job"
	"github.com/tutti/tutti/internal/kv/protocol"
	"github.com/tutti/tutti/internal/kv/shard"
)

// A worker is the server's end of a pair.
//
// One goroutine reads its requests, and serves those for data itself; they never block, but may be parked.
// Each other request gets a goroutine. Answers are queued, from any goroutine, for one that sends them, so
// a slow worker holds up no other.
type worker struct {
	pair *protocol.Pair
	ctx  context.Context // ends with the pair

	// These are set by its first request.
	session *session
	rank    int

	keys map[uint32]*key // by the numbers that it has declared; under the session's lock

	mu      sync.Mutex
	answers []answer
	due     chan struct{}
}

type answer struct {
	protocol.Message
	pooled bool // its Data is recycled afterwards
}

var (
	errLeft     = errors.New("has closed the store")
	errStopped  = errors.New("it was told to stop")
	errNonsense = errors.New("a request makes no sense")
)

// A refusal is the error of a request that has changed nothing.
type refusal struct{ error }

// lostError is the error of a request that needs a worker that is gone.
type lostError struct {
	rank int
	error
}

// serve serves a pair to its end.
func (s *server) serve(pair *protocol.Pair) {
	defer pair.Close()
	defer context.AfterFunc(s.ctx, func() { pair.Abort(errStopped) })()
	ctx, stop := context.WithCancel(s.ctx)
	w := &worker{pair: pair, ctx: ctx, keys: map[uint32]*key{}, due: make(chan struct{}, 1)}
	var running sync.WaitGroup
	running.Go(w.write)
	err := w.read(s, &running)
	if err != errLeft {
		pair.Abort(err)
	}
	stop()
	running.Wait()
	if w.session != nil {
		w.session.depart(w, err)
		s.exit(w.session)
	}
}

// read returns what became of the worker.
func (w *worker) read(s *server, running *sync.WaitGroup) error {
	for {
		head, err := w.pair.Next()
		if err != nil {
			return err
		}
		m := protocol.Message{Head: head, Data: protocol.Buffer(int(head.Sizes[0])), IDs: protocol.Buffer(int(head.Sizes[1]))}
		switch err := w.pair.Read(m.Data, m.IDs); {
		case err != nil:
			return err
		case m.Verb == protocol.Leave:
			return errLeft
		case (m.Verb == protocol.Open) != (w.session == nil):
			return errNonsense
		case m.Verb == protocol.Open:
			w.reply(m.ID, nil, w.open(s, m.Data))
		case m.Verb < protocol.Open:
			w.session.serveData(&request{Message: m, worker: w})
		default:
			running.Go(func() {
				result, err := w.control(m.Verb, m.Data)
				w.reply(m.ID, result, err)
			})
		}
	}
}

func (w *worker) open(s *server, text []byte) error {
	var o protocol.Opening
	if json.Unmarshal(text, &o) != nil || o.Rank < 0 || o.Rank >= o.Workers || o.Workers > job.MaxSize ||
		o.Server < 0 || o.Server >= o.Servers || o.Servers > shard.MaxServers {
		return errNonsense
	}
	w.session, w.rank = s.enter(o), o.Rank
	if w.session.Settings != o.Settings {
		w.session.depart(w, errNonsense)
		s.exit(w.session)
		w.session = nil
		return errNonsense
	}
	return w.session.arrive(w)
}

func (w *worker) control(verb protocol.Verb, text []byte) (any, error) {
	switch s := w.session; verb {
	case protocol.Restore:
		return call(w, text, s.restore)
	case protocol.Declare:
		return call(w, text, s.declare)
	case protocol.Meet:
		return call(w, text, s.meet)
	case protocol.Count:
		return s.count(), nil
	case protocol.Freeze:
		return call(w, text, s.freeze)
	case protocol.Write:
		return call(w, text, s.write)
	case protocol.Finish:
		return call(w, text, s.finish)
	}
	return nil, errNonsense
}

func call[Argument, Result any](w *worker, text []byte, fn func(*worker, Argument) (Result, error)) (any, error) {
	var argument Argument
	if err := json.Unmarshal(text, &argument); err != nil {
		return nil, fmt.Errorf("%w: %v", errNonsense, err)
	}
	return fn(w, argument)
}

// reply answers a request with an error, or else with a result as JSON.
func (w *worker) reply(id uint64, result any, err error) {
	a := answer{Message: protocol.Message{Head: protocol.Head{ID: id}}}
	if err == nil {
		a.Data, err = json.Marshal(result)
	}
	if err != nil {
		a.Status, a.Data = protocol.Failed, []byte(err.Error())
	}
	switch err := err.(type) {
	case refusal:
		a.Status = protocol.Refused
	case lostError:
		a.Status, a.Number = protocol.Lost, uint64(err.rank)
	}
	w.queue(a)
}

func (w *worker) queue(a answer) {
	w.mu.Lock()
	w.answers = append(w.answers, a)
	w.mu.Unlock()
	select {
	case w.due <- struct{}{}:
	default:
	}
}

// write sends the answers. If that fails, the pair has failed, and the reader finds out.
func (w *worker) write() {
	var batch []answer
	var messages []protocol.Message
	for {
		select {
		case <-w.ctx.Done():
			return
		case <-w.due:
		}
		w.mu.Lock()
		batch, w.answers = w.answers, batch[:0]
		w.mu.Unlock()
		for _, a := range batch {
			messages = append(messages, a.Message)
		}
		if w.pair.Send(messages...) != nil {
			return
		}
		for _, a := range batch {
			if a.pooled {
				protocol.Recycle(a.Data)
			}
		}
		clear(batch)
		clear(messages)
		messages = messages[:0]
	}
}
