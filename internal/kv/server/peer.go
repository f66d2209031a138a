package server

import (
	"encoding/json"
	"errors"
	"fmt"

	"github.com/tutti/tutti/internal/kv/protocol"
)

// A peer is the other end of a Conn: a worker, or a shard's other server. Its first message says which.
type peer struct {
	server  *server
	conn    *protocol.Conn
	session *session // once it is admitted, and until it is dropped
	dropped bool

	// Of a worker.
	rank   int
	keys   map[uint32]*key // by the numbers that it has declared
	change uint64          // the shard's latest, after its latest request for data
}

var (
	errStopped  = protocol.CloseError("was told to stop")
	errDropped  = errors.New("the worker is gone")
	errNonsense = errors.New("a request makes no sense")
)

// A refusal is the error of a request that has changed nothing.
type refusal struct{ error }

// lostError is the error of a request that needs a worker that is gone.
type lostError struct {
	rank int
	error
}

func (s *server) start(conn *protocol.Conn) *peer {
	p := &peer{server: s, conn: conn}
	if s.peers[p] = true; conn.Transport == "shm" {
		s.addColocated(1)
	}
	conn.Start(s.Engine, p, &s.running)
	return p
}

// Place is part of protocol.Handler, as are the next four.
func (p *peer) Place(h *protocol.Head) (data, ids []byte, err error) {
	return protocol.Buffer(int(h.Sizes[0])), protocol.Buffer(int(h.Sizes[1])), nil
}

func (p *peer) Handle(m *protocol.Message) error {
	switch s := p.session; {
	case s != nil && s.partner == p:
		return s.fromPartner(m)
	case s != nil && m.Verb.ForData():
		s.serveData(request{Message: *m, worker: p})
		p.change = s.position.Changes
	case s == nil && m.Verb == verbFollow:
		return p.server.follow(p, m.Data)
	case (s == nil) != (m.Verb == protocol.Open):
		return errNonsense
	default:
		m := *m
		p.server.running.Go(func() { p.control(s, m) })
	}
	return nil
}

// Full holds a worker back while its latest change queues for the backup. So that queue stays in the cache, and workers
// take turns in it.
func (p *peer) Full() bool {
	s := p.session
	return s != nil && s.partner != nil && s.partner != p && s.primary && s.partner.conn.Queues(p.change)
}

func (p *peer) Turn() (busy bool) { return true }

func (p *peer) Closed(cause error) {
	if delete(p.server.peers, p); p.conn.Transport == "shm" {
		p.server.addColocated(-1)
	}
	p.drop(cause)
}

// drop ends p's part in its session, and its Conn.
func (p *peer) drop(cause error) {
	p.conn.Close(cause)
	s := p.session
	p.session, p.dropped = nil, true
	switch {
	case s == nil || p.server.ctx.Err() != nil: // a server that stops leaves its backups as one that is killed does
	case s.partner == p:
		s.losePartner(cause)
	default:
		s.depart(p, cause)
	}
}

// probe is for each tick at which something waits for p.
func (p *peer) probe() {
	if err := p.conn.Probe(); err != nil {
		p.drop(err)
	}
}

func (p *peer) control(s *session, m protocol.Message) {
	switch m.Verb {
	case protocol.Open:
		call(p, m, p.server.open)
	case protocol.Restore:
		call(p, m, s.restore)
	case protocol.Declare:
		call(p, m, s.declare)
	case protocol.Meet:
		call(p, m, s.meet)
	case protocol.Count:
		call(p, m, s.count)
	case protocol.Freeze:
		call(p, m, s.freeze)
	case protocol.Cut:
		call(p, m, s.cut)
	case protocol.Write:
		call(p, m, s.write)
	case protocol.Finish:
		call(p, m, s.finish)
	default:
		call(p, m, func(*peer, any) (any, error) { return nil, errNonsense })
	}
}

// call answers a request with the result of fn, which has the lock.
func call[Argument, Result any](p *peer, m protocol.Message, fn func(*peer, Argument) (Result, error)) {
	var argument Argument
	var result Result
	err := json.Unmarshal(m.Data, &argument)
	p.server.Lock()
	defer p.server.Unlock()
	if p.dropped || p.server.ctx.Err() != nil {
		return
	} else if err != nil {
		err = fmt.Errorf("%w: %v", errNonsense, err)
	} else {
		result, err = fn(p, argument)
	}
	if err != nil {
		p.fail(m.ID, err)
		return
	}
	p.answer(&protocol.Message{Head: protocol.Head{ID: m.ID}, Data: encode(result)}, protocol.Lent)
}

func encode(v any) []byte {
	text, _ := json.Marshal(v) // none has anything that could fail
	return text
}

// fail answers a request with an error.
func (p *peer) fail(id uint64, err error) {
	m := protocol.Message{Head: protocol.Head{ID: id, Status: protocol.Failed}, Data: []byte(err.Error())}
	switch err := err.(type) {
	case refusal:
		m.Status = protocol.Refused
	case lostError:
		m.Status, m.Rank = protocol.Lost, uint32(err.rank)
	}
	p.answer(&m, protocol.Lent)
}

// answer sends m once the backup, if there is one, has all changes so far.
func (p *peer) answer(m *protocol.Message, o protocol.Ownership) {
	if s := p.session; s != nil {
		if m.Changes = s.position.Changes; s.partner != nil && s.acked < m.Changes {
			s.hold(p, *m, o)
			return
		}
	}
	p.conn.Send(m, o)
}
