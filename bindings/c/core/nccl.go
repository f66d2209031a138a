//go:build cgo && linux

package main

// #include "caller.h"
import "C"

import (
	"context"
	"errors"
	"time"
	"unsafe"

	"github.com/tutti/tutti/internal/comm"
	"github.com/tutti/tutti/internal/job"
	"github.com/tutti/tutti/internal/job/uniqueid"
	"github.com/tutti/tutti/internal/nccl"
)

// growTime is how long ranks wait for one that has not come, as they do in tutti_join_id.
const growTime = 30 * time.Minute

func idAt(id *C.tutti_id) *uniqueid.ID { return (*uniqueid.ID)(unsafe.Pointer(id)) }

// refuseMisuse marks the errors that come from the program's arguments or settings.
func refuseMisuse(err error) error {
	if errors.Is(err, uniqueid.ErrInvalid) || errors.As(err, new(nccl.UsageError)) {
		return refusal{err}
	}
	return err
}

//export core_private_nccl_settings
func core_private_nccl_settings(self *C.caller) C.int {
	return guard(self, func() error {
		adoptEnvironment()
		return refuseMisuse(nccl.AdoptSettings())
	})
}

//export core_private_limit_blocks
func core_private_limit_blocks(self *C.caller, handle C.tutti_comm, most C.int) C.int {
	return withComm(self, handle, func(c *communicator) error {
		nccl.LimitBlocks(c.Comm, int32(most))
		return nil
	})
}

//export core_private_nccl_id
func core_private_nccl_id(self *C.caller, id *C.tutti_id) C.int {
	return guard(self, func() (err error) {
		adoptEnvironment()
		*idAt(id), err = nccl.NewID()
		return refuseMisuse(err)
	})
}

//export core_private_grow_id
func core_private_grow_id(self *C.caller, handle C.tutti_comm, id *C.tutti_id) C.int {
	return withComm(self, handle, func(c *communicator) error {
		adoptEnvironment()
		made, err := c.parent.NewID(c.Comm)
		if err == nil {
			*idAt(id) = made
		}
		return refuseMisuse(err)
	})
}

//export core_private_grow
func core_private_grow(self *C.caller, handle C.tutti_comm, id *C.tutti_id, rank, size C.int, out *C.tutti_comm) C.int {
	grow := func(with func(context.Context, *uniqueid.ID, job.Config) (*comm.Comm, error)) error {
		adoptEnvironment()
		config, err := job.FromEnv(func(c *job.Config) { c.Rank, c.Size, c.Addr = int(rank), int(size), "" })
		if err != nil {
			return refusal{err}
		}
		return refuseMisuse(create(self, out, growTime, 0, func(ctx context.Context) (*comm.Comm, error) {
			return with(ctx, idAt(id), config)
		}))
	}
	if handle == 0 {
		return guard(self, func() error { return grow(nccl.Enter) })
	}
	return withComm(self, handle, func(c *communicator) error {
		if c.interruptedOn(self) {
			return errNested
		}
		return grow(func(ctx context.Context, id *uniqueid.ID, config job.Config) (*comm.Comm, error) {
			return c.parent.Grow(ctx, c.Comm, id, config)
		})
	})
}
