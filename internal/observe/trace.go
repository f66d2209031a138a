package observe

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"slices"
	"time"

	"golang.org/x/sys/unix"
)

// A trace is a JSON array of Chrome trace events, with a process for each rank.
// All ranks that see the file add to it, under a lock, and each addition leaves it whole.
const (
	traceStart = "[\n" + `{"name":"tutti","ph":"M","pid":0}`
	traceEnd   = "\n]\n"
)

// No rank writes before all have started, so a trace that is older than this process is an earlier
// job's. File times come from a coarser clock, which lags by up to clockStep.
var processStart = time.Now()

const clockStep = 20 * time.Millisecond

// A rank may freeze while it holds the lock, and must not take the others with it. So they wait for the lock
// only so long, and meanwhile keep up to maxBacklog bytes of events.
const (
	flushPatience = 10 * time.Millisecond
	closePatience = 2 * time.Second
	openPatience  = 30 * time.Second // all ranks want it at once
	maxBacklog    = 64 << 20
)

var errLocked = errors.New("another process keeps it locked")

type traceFile struct {
	file     *os.File
	rank     int
	backlog  []byte
	threads  map[uint64]int // of collectives, by communicator
	messages []int64        // when the latest call on each thread of messages ended
}

func openTrace(config Config) (*traceFile, error) {
	file, err := os.OpenFile(config.Trace, os.O_RDWR|os.O_CREATE, 0o666)
	if err != nil {
		return nil, err
	}
	t := &traceFile{file: file, rank: config.Rank, threads: map[uint64]int{}}
	name, _ := json.Marshal(fmt.Sprintf("rank %d on %s", config.Rank, config.Host)) // a string always encodes
	err = t.locked(openPatience, func() error {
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

// add writes calls, or keeps them for the next time if the file is locked and this is not the last.
func (t *traceFile) add(calls []Call, last bool) error {
	for _, c := range calls {
		began := c.Began.UnixNano()
		t.backlog = fmt.Appendf(t.backlog, ",\n"+`{"name":%q,"ph":"X","pid":%d,"tid":%d,"ts":%d.%03d,"dur":%d.%03d,`+
			`"args":{"call":%d,"bytes":%d,"algorithm":%q,"failed":%t}}`,
			c.Name, t.rank, t.thread(c), began/1000, began%1000, c.Took/1000, c.Took%1000, c.Number, c.Bytes, c.Algorithm, c.Failed)
	}
	if len(t.backlog) == 0 {
		return nil
	}
	patience := flushPatience
	if last {
		patience = closePatience
	}
	err := t.locked(patience, func() error { return t.append(t.backlog) })
	if errors.Is(err, errLocked) && !last && len(t.backlog) < maxBacklog {
		return nil
	}
	t.backlog = nil
	return err
}

// maxThreads bounds what a program that splits without end makes a trace remember.
const maxThreads = 1000

// thread returns the track for a call: odd for each communicator's collectives, and even for messages.
func (t *traceFile) thread(c Call) int {
	if c.Number == 0 {
		return 2*t.messageThread(c) + 2
	}
	n, ok := t.threads[c.Comm]
	if !ok {
		if n = len(t.threads); n < maxThreads {
			t.threads[c.Comm] = n
		}
	}
	return 2*n + 1
}

// messageThread keeps sends and receives that ran side by side apart: slices on one track must nest.
func (t *traceFile) messageThread(c Call) int {
	began := c.Began.UnixNano()
	n := slices.IndexFunc(t.messages, func(ended int64) bool { return ended <= began })
	if n < 0 {
		if n = len(t.messages); n == maxThreads {
			return n
		}
		t.messages = append(t.messages, 0)
	}
	t.messages[n] = began + int64(c.Took)
	return n
}

func (t *traceFile) append(events []byte) error {
	info, err := t.file.Stat()
	if err != nil {
		return err
	}
	end := info.Size() - int64(len(traceEnd))
	if _, err = t.file.WriteAt(append(events, traceEnd...), end); err != nil { // a full disk takes a part
		_ = t.file.Truncate(info.Size())
		_, _ = t.file.WriteAt([]byte(traceEnd), end)
	}
	return err
}

func (t *traceFile) locked(patience time.Duration, fn func() error) error {
	fd := int(t.file.Fd())
	err := unix.Flock(fd, unix.LOCK_EX|unix.LOCK_NB)
	for began := time.Now(); err == unix.EWOULDBLOCK && time.Since(began) < patience; {
		time.Sleep(time.Millisecond)
		err = unix.Flock(fd, unix.LOCK_EX|unix.LOCK_NB)
	}
	if err == unix.EWOULDBLOCK {
		err = errLocked
	}
	if err != nil {
		return fmt.Errorf("locking %s: %w", t.file.Name(), err)
	}
	defer unix.Flock(fd, unix.LOCK_UN)
	return fn()
}
