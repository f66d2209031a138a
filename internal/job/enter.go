package job

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/tutti/tutti/internal/after"
	"github.com/tutti/tutti/internal/job/address"
	"github.com/tutti/tutti/internal/job/wire"
)

// attempts are a newcomer's invitations that came to nothing. Each has held the members up, so one who may be the cause,
// say by being out of reach, must not try for ever.
type attempts struct {
	count int
	time  time.Duration
}

const (
	maxAttempts     = 20
	attemptTimeouts = 3 // how many timeouts they may take in all
)

var errNoMember = errors.New("the job has ended, or runs elsewhere")

// enter makes this process a member of a running job.
func enter(ctx context.Context, cfg Config, boot bootstrap) (j *Job, err error) {
	for spent := new(attempts); j == nil && err == nil; {
		j, err = tryToEnter(ctx, cfg, boot, spent)
	}
	return j, err
}

// tryToEnter waits at one member until that admits this process. It returns neither a job nor an error if the member
// goes, or if an attempt fails and another may follow.
func tryToEnter(ctx context.Context, cfg Config, boot bootstrap, spent *attempts) (*Job, error) {
	outside := newJob(cfg)
	defer outside.Close()
	outside.key = boot.key
	outside.serveStatus()

	patience := cfg.Timeout
	if !cfg.entering() { // a member has just answered
		patience = bindTime
	}
	searching, stop := context.WithCancel(ctx)
	defer stop()
	if patience != 0 {
		defer time.AfterFunc(patience, stop).Stop()
	}
	found, err := outside.findJob(searching, boot, forEntry, "this newcomer", "a member")
	if errors.Is(err, context.Canceled) && ctx.Err() == nil {
		return nil, fmt.Errorf("no member has answered at %s for %v: %w", cfg.Join, patience, errNoMember)
	} else if err != nil {
		return nil, err
	}

	defer outside.waitInJoin(func() string { return "the members of the job to call Grow" })()
	s := openContact(ctx, outside, found)
	defer s.close()
	msg := s.next()
	if msg == nil {
		return nil, s.failure()
	}
	invited, err := parseInvitation(msg)
	if err != nil {
		return nil, fmt.Errorf("a member sent a %w", err)
	}

	began := time.Now()
	j, err := invited.follow(s.connected, cfg, boot.key, nil)
	if err == nil && s.next() != nil {
		a := &admission{cfg: j.cfg, key: boot.key, port: int(address.Of(found.Socket.RemoteAddr()).Port())}
		if invited.loopback {
			a.bind = address.Of(found.Socket.RemoteAddr()).Addr()
		}
		a.open()
		j.succeed(a)
		return j, nil
	} else if err == nil {
		j.Close()
		err = errors.New("the members did not go on with it")
	}
	spent.count, spent.time = spent.count+1, spent.time+time.Since(began)
	if spent.count == maxAttempts || cfg.Timeout != 0 && spent.time > attemptTimeouts*cfg.Timeout {
		return nil, fmt.Errorf("%d attempts to enter the job have failed; the last: %w", spent.count, err)
	}
	cfg.Log.Info("tutti: an attempt to enter the job has failed", "cause", err)
	return nil, s.failure()
}

// A contact is the member at which a newcomer waits.
type contact struct {
	caller    context.Context
	connected context.Context // ends when the member goes, falls silent or refuses, or with caller
	hangUp    context.CancelCauseFunc
	messages  chan []byte // the invitation, and then the admission
	running   sync.WaitGroup
}

func openContact(ctx context.Context, outside *Job, found address.Found) *contact {
	s := &contact{caller: ctx, messages: make(chan []byte, 2)}
	s.connected, s.hangUp = context.WithCancelCause(ctx)
	frames, timeout := wire.NewConn(found.Conn), outside.cfg.Timeout
	frames.Send(outside.registration(0).encode())
	s.running.Go(func() {
		defer s.hangUp(nil)
		defer frames.Close()
		defer after.Done(s.connected, frames.Close)()
		for expected := msgInvite; expected <= msgAdmitted; {
			if timeout != 0 {
				found.Socket.SetReadDeadline(time.Now().Add(timeout))
			}
			switch msg, err := frames.Receive(maxFrame); {
			case err != nil:
				return
			case msg[0] == msgFailed:
				s.hangUp(parseFailure(msg))
			case msg[0] == expected:
				s.messages <- msg
				expected++
			}
		}
		<-s.connected.Done()
	})
	s.running.Go(func() {
		for s.connected.Err() == nil {
			select {
			case <-s.connected.Done():
			case <-time.After(outside.cfg.beat()):
				frames.Send([]byte{msgWaiting})
			}
		}
	})
	return s
}

// next returns the member's next message, or nil if there will be none.
func (s *contact) next() []byte {
	select {
	case msg := <-s.messages:
		return msg
	case <-s.connected.Done():
		if len(s.messages) > 0 {
			return <-s.messages
		}
		return nil
	}
}

// failure returns why this process should not try again, or nil.
func (s *contact) failure() error {
	if err := s.caller.Err(); err != nil {
		return fmt.Errorf("this newcomer gave up waiting for the members to call Grow: %w", err)
	}
	if cause := context.Cause(s.connected); cause != context.Canceled {
		return cause
	}
	return nil
}

func (s *contact) close() {
	s.hangUp(nil)
	s.running.Wait()
}
