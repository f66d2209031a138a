//go:build linux && !tutti_static

package launcher

import (
	"cmp"
	"errors"
	"fmt"
	"path/filepath"
	"runtime"
	"strings"
	"unsafe"

	"github.com/ebitengine/purego"
	"golang.org/x/sys/unix"
)

// Types and constants of the PMIx standard's binary interface.
type (
	pmixProc struct {
		_    [256]byte // the job's name
		rank uint32
	}
	pmixValue struct {
		kind uint16
		text *byte // the first member of a union of 24 bytes
		_    [16]byte
	}
	pmixSwitch struct { // a pmix_info_t that holds a bool
		key  [512]byte
		_    uint64 // flags
		kind uint16
		_    [6]byte
		on   bool
		_    [23]byte
	}
)

const (
	pmixBool   = 1
	pmixString = 3
	pmixGlobal = 3 // the scope of a value that all ranks may read

	pmixTimeout  = -24
	pmixNotFound = -46
)

type pmix struct {
	init     func(self *pmixProc, info, infos uintptr) int32
	put      func(scope uint8, key string, value *pmixValue) int32
	commit   func() int32
	get      func(from *pmixProc, key string, info *pmixSwitch, infos uintptr, value **pmixValue) int32
	finalize func(info, infos uintptr) int32
}

// broadcastPMIx goes through the PMIx server of Open MPI's launcher. With second set, this rank waits until another
// of its host has fetched the value.
func broadcastPMIx(rank int, second bool, value string) (string, error) {
	lib, err := loadPMIx()
	if err != nil {
		return "", err
	}
	var self pmixProc
	if err := pmixError("PMIx_Init", lib.init(&self, 0, 0)); err != nil {
		return "", err
	}
	defer lib.finalize(0, 0)
	now := &pmixSwitch{kind: pmixBool, on: true}
	copy(now.key[:], "pmix.immediate")
	if rank != 0 {
		if !second {
			now = nil
		}
		// The server asks rank 0's, which answers once there is a value, or says after a while that there is none.
		var status int32
		self.rank = 0
		poll(func() bool {
			value, status = lib.read(self, now)
			return status != pmixTimeout && status != pmixNotFound
		})
		return value, pmixError("PMIx_Get", status)
	}
	// If an earlier program of this rank has left a value, the other hosts may have kept that.
	if earlier, status := lib.read(self, now); status == 0 {
		return earlier, nil
	}
	return value, lib.write(value)
}

func pmixError(call string, status int32) error {
	if status == 0 {
		return nil
	}
	return fmt.Errorf("%s failed with status %d", call, status)
}

// write gives the server this rank's value.
func (lib *pmix) write(value string) error {
	text := append([]byte(value), 0)
	defer runtime.KeepAlive(text)
	if err := pmixError("PMIx_Put", lib.put(pmixGlobal, key, &pmixValue{kind: pmixString, text: unsafe.SliceData(text)})); err != nil {
		return err
	}
	return pmixError("PMIx_Commit", lib.commit())
}

// read returns a rank's value. option may be nil.
func (lib *pmix) read(from pmixProc, option *pmixSwitch) (value string, status int32) {
	var options uintptr
	if option != nil {
		options = 1
	}
	var got *pmixValue // a few bytes that are never freed
	if status = lib.get(&from, key, option, options, &got); status != 0 || got == nil || got.kind != pmixString {
		return "", cmp.Or(status, pmixNotFound)
	}
	return unix.BytePtrToString(got.text), 0
}

func loadPMIx() (*pmix, error) {
	for _, path := range pmixPaths() {
		handle, err := purego.Dlopen(path, purego.RTLD_NOW|purego.RTLD_GLOBAL)
		if err != nil {
			continue
		}
		lib := new(pmix)
		for name, fn := range map[string]any{
			"PMIx_Init": &lib.init, "PMIx_Put": &lib.put, "PMIx_Commit": &lib.commit,
			"PMIx_Get": &lib.get, "PMIx_Finalize": &lib.finalize,
		} {
			symbol, err := purego.Dlsym(handle, name)
			if err != nil {
				return nil, err
			}
			purego.RegisterFunc(fn, symbol)
		}
		return lib, nil
	}
	return nil, errors.New("libpmix.so.2 was not found; add its folder to LD_LIBRARY_PATH")
}

// pmixPaths lists the library that the launcher's own daemon has loaded, which is sure to match, and then
// the system's. Open MPI 4 may have built it into a plug-in.
func pmixPaths() []string {
	const name = "libpmix.so.2"
	for pid := range ancestorPids() {
		maps := procFile(pid, "maps")
		for _, library := range []string{name, "mca_pmix_pmix3x.so"} {
			for line := range strings.Lines(maps) {
				if _, path, _ := strings.Cut(strings.TrimSpace(line), " /"); strings.HasPrefix(filepath.Base(path), library) {
					return []string{"/" + path, name}
				}
			}
		}
	}
	return []string{name}
}
