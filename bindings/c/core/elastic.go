//go:build cgo && linux

package main

/*
#include "caller.h"
#include "elastic.h"

static inline int call_transfer(elastic_transfer transfer, uint64_t stream, int load) { return transfer(stream, load); }
*/
import "C"

import (
	"cmp"
	"context"
	"errors"
	"io"
	"unsafe"

	"github.com/tutti/tutti/internal/comm"
	"github.com/tutti/tutti/internal/elastic"
	"github.com/tutti/tutti/internal/job"
)

// An elasticRun is what the handle of an elastic_view stands for.
type elasticRun struct {
	*elastic.Run
	comm, participants *comm.Comm // as last shown
	handle             C.tutti_comm
}

var (
	runs    = table[*elasticRun]{what: "elastic run"}
	streams = table[func([]byte) (int, error)]{what: "stream of state"}
)

// A foreignState is saved and loaded by the program.
type foreignState struct{ transfer C.elastic_transfer }

func (foreignState) Atomic() {}

func (s foreignState) Save(w io.Writer) error { return s.call(w.Write, 0) }

func (s foreignState) Load(r io.Reader) error {
	return s.call(func(p []byte) (int, error) { return io.ReadFull(r, p) }, 1)
}

func (s foreignState) call(move func([]byte) (int, error), load C.int) error {
	stream := streams.add(move)
	defer streams.take(stream)
	if C.call_transfer(s.transfer, stream, load) != 0 {
		return errors.New("the program has raised an exception")
	}
	return nil
}

// show brings view up to date.
func (r *elasticRun) show(view *C.elastic_view) {
	if r.comm != r.Comm() {
		_, _ = comms.take(r.handle) // there is none at first
		r.comm, r.handle = r.Comm(), adopt(r.Comm(), 0)
	}
	if r.participants != r.Participants() {
		r.participants = r.Participants()
		view.changes++
	}
	view.comm, view.rank, view.size = r.handle, C.int(r.participants.Rank()), C.int(r.participants.Size())
}

func withRun(self *C.caller, handle C.uint64_t, body func(*elasticRun) error) C.int {
	return guard(self, func() error {
		r, err := runs.get(handle)
		if err != nil {
			return err
		}
		return body(r)
	})
}

//export core_private_elastic_join
func core_private_elastic_join(self *C.caller, transfer C.elastic_transfer, view *C.elastic_view) C.int {
	return guard(self, func() error {
		adoptEnvironment()
		config, err := job.FromEnv()
		if err != nil {
			return refusal{err}
		}
		return supervise(self, 0, func(ctx context.Context) error {
			c, err := comm.Join(ctx, config)
			if err != nil {
				return err
			}
			view.newcomer = C.int(min(c.Census().Epoch, 1))
			r := new(elasticRun)
			if r.Run, err = elastic.Start(ctx, c, foreignState{transfer}); err == nil {
				view.run = runs.add(r)
				r.show(view)
			}
			return err
		})
	})
}

//export core_private_elastic_copy
func core_private_elastic_copy(self *C.caller, stream C.uint64_t, data unsafe.Pointer, bytes C.size_t) C.int {
	return guard(self, func() error {
		move, err := streams.get(stream)
		if err == nil {
			_, err = move(unsafe.Slice((*byte)(data), bytes))
		}
		return err
	})
}

//export core_private_elastic_commit
func core_private_elastic_commit(self *C.caller, view *C.elastic_view, places *C.tutti_place, count C.size_t) C.int {
	return withRun(self, view.run, func(r *elasticRun) (err error) {
		var failure error
		for _, p := range unsafe.Slice(places, count) {
			at, err := placeOf(&p)
			if err == nil {
				err = at.stream.Sync(context.Background())
			}
			failure = cmp.Or(failure, err)
		}
		waiting := &supervisor{Context: context.Background(), self: self}
		committed := r.Confirm(waiting, failure)
		if waiting.err != nil {
			r.Abort(waiting.err)
			return waiting.err
		}
		if !committed {
			err = supervise(self, 0, func(ctx context.Context) (err error) {
				committed, err = r.Recover(ctx, failure)
				return err
			})
		}
		if view.committed = 0; committed {
			view.committed = 1
		}
		r.show(view)
		return err
	})
}

//export core_private_elastic_next
func core_private_elastic_next(self *C.caller, view *C.elastic_view) C.int {
	return withRun(self, view.run, func(r *elasticRun) error {
		if r.Skip() {
			return nil
		}
		err := supervise(self, 0, r.Next)
		if r.show(view); errors.Is(err, elastic.ErrLeft) {
			view.left, err = 1, nil
		}
		return err
	})
}

//export core_private_elastic_leave
func core_private_elastic_leave(self *C.caller, handle C.uint64_t) C.int {
	return withRun(self, handle, func(r *elasticRun) error { r.Leave(); return nil })
}

//export core_private_elastic_ids
func core_private_elastic_ids(self *C.caller, handle C.uint64_t, present C.int, ids *C.int64_t) C.int {
	return withRun(self, handle, func(r *elasticRun) error {
		c := r.participants
		if present != 0 {
			c = r.comm
		}
		for rank := range c.Size() {
			unsafe.Slice(ids, c.Size())[rank] = C.int64_t(c.Member(rank).ID)
		}
		return nil
	})
}

//export core_private_elastic_close
func core_private_elastic_close(self *C.caller, handle C.uint64_t, reason *C.char) C.int {
	return guard(self, func() error {
		r, err := runs.take(handle)
		if err != nil {
			return err
		}
		_, _ = comms.take(r.handle) // unless the program has closed it
		if reason != nil {
			r.Abort(errors.New(C.GoString(reason)))
			return nil
		}
		return supervise(self, 0, func(ctx context.Context) error {
			defer context.AfterFunc(ctx, func() { r.Comm().Abort(context.Cause(ctx)) })()
			return r.Close()
		})
	})
}
