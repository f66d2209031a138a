// Package nccl holds the logic of libnccl that tutti's own interface lacks: NCCL's variables, and its way to grow.
package nccl

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/tutti/tutti/internal/buffer"
	"github.com/tutti/tutti/internal/comm"
	"github.com/tutti/tutti/internal/elem"
	"github.com/tutti/tutti/internal/fault"
	"github.com/tutti/tutti/internal/job"
	"github.com/tutti/tutti/internal/job/uniqueid"
	"github.com/tutti/tutti/internal/plan"
	"github.com/tutti/tutti/internal/progress"
)

// A UsageError is a call or a variable that NCCL does not allow.
type UsageError string

func (e UsageError) Error() string { return string(e) }

func misuse(format string, args ...any) error { return UsageError(fmt.Sprintf(format, args...)) }

// A Parent is what a communicator keeps in order to grow. As NCCL has it, the communicator stays as it is, and its members
// form a new job with the newcomers. The zero value is ready.
type Parent struct {
	mu     sync.Mutex
	root   *uniqueid.GrowRoot // of the latest id that this rank has made
	unused bool               // no Grow has taken that
}

// NewID makes the id for c's next Grow. Those that wait with it fail if c fails or closes.
func (p *Parent) NewID(c *comm.Comm) (uniqueid.ID, error) {
	if err := c.Err(); err != nil {
		return uniqueid.ID{}, err
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.root != nil {
		if !p.root.Ended() {
			return uniqueid.ID{}, misuse("the communicator's previous id has not been used; call ncclCommGrow first")
		}
		p.root.Close()
	}
	root, err := uniqueid.NewGrowRoot(c.Rank(), c.Size(), c.Config().Timeout)
	if err != nil {
		return uniqueid.ID{}, err
	}
	p.root, p.unused = root, true
	go func() {
		for ; !root.Ended(); time.Sleep(progress.Tick) {
			if err := c.Err(); err != nil {
				root.Fail(err)
			}
		}
	}()
	return root.ID, nil
}

// Close is for when the communicator closes.
func (p *Parent) Close() {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.root != nil {
		p.root.Close()
	}
}

// take returns the root of an id that has not been used, or nil.
func (p *Parent) take() *uniqueid.GrowRoot {
	p.mu.Lock()
	defer p.mu.Unlock()
	if !p.unused {
		return nil
	}
	p.unused = false
	return p.root
}

// Grow is collective over c, and returns the communicator that its members form with those that call [Enter]. id is
// zero, or what the program takes to be the id; Grow sets it. A newcomer's failure leaves c usable.
func (p *Parent) Grow(ctx context.Context, c *comm.Comm, id *uniqueid.ID, config job.Config) (grown *comm.Comm, err error) {
	root := p.take()
	var client *uniqueid.GrowClient
	err = c.InTurn(ctx, func() (err error) {
		client, err = connectMembers(ctx, c, root, id, config)
		return err
	})
	if err == nil {
		grown, err = join(ctx, client)
	}
	// Either call returns only when the root has told all ranks, so the process may then exit.
	if root != nil && err != nil {
		root.Fail(err)
	} else if root != nil {
		root.Close()
	}
	return grown, err
}

// Enter is a newcomer's side of [Parent.Grow].
func Enter(ctx context.Context, id *uniqueid.ID, config job.Config) (*comm.Comm, error) {
	client, err := id.Connect(ctx, config, false)
	if err != nil {
		return nil, err
	}
	return join(ctx, client)
}

func join(ctx context.Context, client *uniqueid.GrowClient) (grown *comm.Comm, err error) {
	err = client.Join(ctx, func(ctx context.Context, config job.Config) (err error) {
		grown, err = comm.Join(ctx, config)
		return err
	})
	if err != nil && grown != nil {
		grown.Abort(err)
		_ = grown.Close() // it can only repeat err
		grown = nil
	}
	return grown, err
}

// connectMembers hands the id round. Until every member has reached the root, only c would notice the loss of one.
func connectMembers(ctx context.Context, c *comm.Comm, root *uniqueid.GrowRoot, id *uniqueid.ID, config job.Config) (*uniqueid.GrowClient, error) {
	shared, maker, err := shareID(ctx, c, root)
	if err != nil {
		return nil, err
	}
	var client *uniqueid.GrowClient
	if *id != (uniqueid.ID{}) && *id != shared {
		err = misuse("rank %d gave ncclCommGrow an id that is not the communicator's latest", c.Rank())
	} else if client, err = shared.Connect(ctx, config, true); err != nil && ctx.Err() == nil && !namesRanks(err) {
		err = blame(c, maker, fmt.Errorf("does not answer: %w", err))
	}
	*id = shared
	problem := make([]byte, maxProblem)
	if err != nil {
		copy(problem, err.Error())
	}
	problems, lost := allGather(ctx, c, problem)
	if err != nil {
		return nil, cmp.Or(lost, err) // c knows best why the root has gone
	}
	if rank := slices.IndexFunc(problems, func(p []byte) bool { return p[0] != 0 }); lost == nil && rank >= 0 {
		lost = blame(c, rank, fmt.Errorf("cannot grow: %s", bytes.TrimRight(problems[rank], "\x00")))
	}
	if lost != nil {
		return nil, client.Fail(ctx, lost)
	}
	return client, nil
}

func namesRanks(err error) bool {
	return errors.As(err, new(*fault.PeerError)) || errors.As(err, new(*fault.MismatchError))
}

func blame(c *comm.Comm, rank int, cause error) error {
	return &fault.PeerError{Rank: rank, Host: c.Member(rank).Host, Pid: c.Member(rank).Pid, Err: cause}
}

// maxProblem is how many bytes of its error a member tells the others.
const maxProblem = 256

// shareID returns the id that one member has made. One that has failed gives way to another, but else tells its cause.
func shareID(ctx context.Context, c *comm.Comm, root *uniqueid.GrowRoot) (id uniqueid.ID, maker int, err error) {
	const none, failed, live = 0, 1, 2
	own := make([]byte, 1+len(id))
	if root != nil {
		if own[0] = live; root.Ended() {
			own[0] = failed
		}
		copy(own[1:], root.ID[:])
	}
	all, err := allGather(ctx, c, own)
	if err != nil {
		return id, 0, err
	}
	for rank, made := range all {
		if made[0] > all[maker][0] {
			maker = rank
		} else if made[0] == live && rank != maker {
			return id, 0, misuse("ranks %d and %d have both called ncclCommGetUniqueId; only one may, before each ncclCommGrow", maker, rank)
		}
	}
	if all[maker][0] == none {
		return id, 0, misuse("no rank has called ncclCommGetUniqueId; one must, before each ncclCommGrow")
	}
	return uniqueid.ID(all[maker][1:]), maker, nil
}

func allGather(ctx context.Context, c *comm.Comm, own []byte) ([][]byte, error) {
	all := make([]byte, c.Size()*len(own))
	err := c.Collective(ctx, &comm.Call{
		Request: plan.Request{Operation: plan.AllGather, Type: elem.Uint8, Count: len(own)},
		Dst:     buffer.FromBytes(all, elem.Uint8), Src: buffer.FromBytes(own, elem.Uint8),
	})
	return slices.Collect(slices.Chunk(all, len(own))), err
}
