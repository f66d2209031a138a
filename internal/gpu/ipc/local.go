package ipc

import (
	"sync"

	"github.com/tutti/tutti/internal/gpu/driver"
)

// localBuffers counts the users of memory that GPUs of this process share, since a free waits only for its own GPU.
var localBuffers = bufferUsers{byName: map[bufferName]*usedBuffer{}}

type bufferUsers struct {
	sync.Mutex
	byName map[bufferName]*usedBuffer
}

type bufferName struct {
	id   uint64
	addr driver.Ptr
}

type usedBuffer struct {
	owner driver.Driver
	users int
}

// UseLocal counts a user of an allocation of this process in, unless it is gone.
// The first names its owner, and the last to leave frees it.
func UseLocal(id uint64, addr driver.Ptr, owner driver.Driver) (release func() error, ok bool) {
	u := &localBuffers
	u.Lock()
	defer u.Unlock()
	name := bufferName{id, addr}
	if owner != nil {
		u.byName[name] = &usedBuffer{owner: owner}
	}
	b := u.byName[name]
	if b == nil {
		return nil, false
	}
	b.users++
	return func() error {
		u.Lock()
		b.users--
		last := b.users == 0
		if last {
			delete(u.byName, name)
		}
		if u.Unlock(); !last {
			return nil
		}
		return b.owner.Free(addr)
	}, true
}
