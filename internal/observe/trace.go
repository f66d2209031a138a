package observe

import (
	"encoding/json"
	"fmt"
	"os"
	"time"

	"golang.org/x/sys/unix"
)

// A trace is a JSON array of Chrome trace events, with a process for each rank and a thread for each
// communicator. All ranks that see the file add to it, under a lock, and each addition leaves it whole.
const (
	traceStart = "[\n" + `{"name":"tutti","ph":"M","pid":0}`
	traceEnd   = "\n]\n"
)

// No rank writes before all have started, so a trace that is older than this process is an earlier
// job's. File times come from a coarser clock, which lags by up to clockStep.
var processStart = time.Now()

const clockStep = 20 * time.Millisecond

type traceFile struct {
	file    *os.File
	rank    int
	threads map[uint64]int
}

func openTrace(config Config) (*traceFile, error) {
	file, err := os.OpenFile(config.Trace, os.O_RDWR|os.O_CREATE, 0o666)
	if err != nil {
		return nil, err
	}
	t := &traceFile{file: file, rank: config.Rank, threads: map[uint64]int{}}
	name, _ := json.Marshal(fmt.Sprintf("rank %d on %s", config.Rank, config.Host)) // a string always encodes
	err = t.locked(func() error {
		if err := t.restart(); err != nil {
			return err
		}
		return t.append(fmt.Appendf(nil, ",\n"+`{"name":"process_name","ph":"M","pid":%d,"args":{"name":%s}}`, t.rank, name))
	})
	if err != nil {
		file.Close()
		return nil, err
	}
	return t, nil
}

// restart makes the file an empty trace, unless it is this job's already.
func (t *traceFile) restart() error {
	info, err := t.file.Stat()
	if err != nil {
		return err
	}
	if info.Size() > 0 {
		start := make([]byte, len(traceStart))
		if _, err := t.file.ReadAt(start, 0); err != nil || string(start) != traceStart {
			return fmt.Errorf("%s exists and is not one of tutti's traces; name another file", t.file.Name())
		}
		if info.ModTime().After(processStart) {
			return nil
		}
	}
	if err := t.file.Truncate(0); err != nil {
		return err
	}
	time.Sleep(clockStep)
	_, err = t.file.WriteAt([]byte(traceStart+traceEnd), 0)
	return err
}

func (t *traceFile) add(calls []Call) error {
	var text []byte
	for _, c := range calls {
		began := c.Began.UnixNano()
		text = fmt.Appendf(text, ",\n"+`{"name":%q,"ph":"X","pid":%d,"tid":%d,"ts":%d.%03d,"dur":%d.%03d,`+
			`"args":{"call":%d,"bytes":%d,"algorithm":%q,"failed":%t}}`,
			c.Name, t.rank, t.thread(c), began/1000, began%1000, c.Took/1000, c.Took%1000, c.Number, c.Bytes, c.Algorithm, c.Failed)
	}
	return t.locked(func() error { return t.append(text) })
}

// maxThreads bounds what a program that splits without end makes a trace remember.
const maxThreads = 1000

// thread returns the track for a call: one for each communicator's collectives, and one for its messages.
func (t *traceFile) thread(c Call) int {
	n, ok := t.threads[c.Comm]
	if !ok {
		if n = len(t.threads); n < maxThreads {
			t.threads[c.Comm] = n
		}
	}
	if c.Number == 0 {
		return 2*n + 2
	}
	return 2*n + 1
}

func (t *traceFile) append(events []byte) error {
	info, err := t.file.Stat()
	if err == nil {
		_, err = t.file.WriteAt(append(events, traceEnd...), info.Size()-int64(len(traceEnd)))
	}
	return err
}

func (t *traceFile) locked(fn func() error) error {
	fd := int(t.file.Fd())
	err := error(unix.EINTR)
	for err == unix.EINTR {
		err = unix.Flock(fd, unix.LOCK_EX)
	}
	if err != nil {
		return fmt.Errorf("locking %s: %w", t.file.Name(), err)
	}
	defer unix.Flock(fd, unix.LOCK_UN)
	return fn()
}
