package observe

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"slices"
	"sync"
	"time"
)

// A trace is a JSON array of Chrome trace events, with a process for each rank. Its first event names the job.
// All ranks that see the file add to it, under a lock, and each addition leaves it whole.
const (
	traceMark = "[\n" + `{"name":"tutti","ph":"M","pid":0`
	traceEnd  = "\n]\n"
)

// starts holds, by a trace's path, its first event as this process first wrote it. All jobs that a process joins are
// parts of one run.
var starts sync.Map

// A rank may freeze while it holds the lock, and must not take the others with it. So they wait for the lock
// only so long, and meanwhile keep up to maxBacklog bytes of events.
const (
	flushPatience = 10 * time.Millisecond
	closePatience = 2 * time.Second
	openPatience  = 30 * time.Second // all ranks want it at once
	maxBacklog    = 64 << 20
)

var errReplaced = errors.New("another job has put its own in that file")

type traceFile struct {
	file     *os.File
	start    []byte // of the file, while it is this run's
	lock     fileLock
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
	t := &traceFile{file: file, lock: fileLock{file: file}, rank: config.Rank, threads: map[uint64]int{}}
	start, _ := starts.LoadOrStore(config.Trace, fmt.Appendf(nil, `%s,"args":{"job":%q}}`, traceMark, config.Job))
	t.start = start.([]byte)
	name, _ := json.Marshal(fmt.Sprintf("rank %d on %s", config.Rank, config.Host)) // a string always encodes
	err = t.lock.do(openPatience, func() error {
		if err := t.restart(); err != nil {
			return err
		}
		return t.append(fmt.Appendf(nil, ",\n"+`{"name":"process_name","ph":"M","pid":%d,"args":{"name":%s}}`, t.rank, name))
	})
	if err != nil {
		return nil, errors.Join(err, file.Close())
	}
	return t, nil
}

func (t *traceFile) startsWith(text []byte) bool {
	start := make([]byte, len(text))
	_, err := t.file.ReadAt(start, 0)
	return err == nil && bytes.Equal(start, text)
}

// restart makes the file an empty trace, unless it is this job's already.
func (t *traceFile) restart() error {
	info, err := t.file.Stat()
	switch {
	case err != nil || t.startsWith(t.start):
		return err
	case info.Size() > 0 && !t.startsWith([]byte(traceMark)):
		return fmt.Errorf("%s exists and is not one of tutti's traces; name another file", t.file.Name())
	}
	if err := t.file.Truncate(0); err != nil {
		return err
	}
	_, err = t.file.WriteAt(append(slices.Clip(t.start), traceEnd...), 0)
	return err
}

// add writes calls, or keeps them for the next time if the file is locked and this is not the last.
func (t *traceFile) add(calls []Call, last bool) error {
	for _, c := range calls {
		// A double, which is all that JSON's readers have, holds the date in whole microseconds and no finer.
		began, ended := c.Began.UnixMicro(), c.Began.Add(c.Took).UnixMicro()
		t.backlog = fmt.Appendf(t.backlog, ",\n"+`{"name":%q,"ph":"X","pid":%d,"tid":%d,"ts":%d,"dur":%d,`+
			`"args":{"call":%d,"bytes":%d,"ns":%d,"algorithm":%q,"failed":%t}}`,
			c.Name, t.rank, t.thread(c), began, ended-began, c.Number, c.Bytes, c.Took, c.Algorithm, c.Failed)
	}
	if len(t.backlog) == 0 {
		return nil
	}
	patience := flushPatience
	if last {
		patience = closePatience
	}
	err := t.lock.do(patience, func() error { return t.append(t.backlog) })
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
	} else if !t.startsWith(t.start) {
		return errReplaced
	}
	end := info.Size() - int64(len(traceEnd))
	if _, err = t.file.WriteAt(append(events, traceEnd...), end); err != nil { // a full disk takes a part
		_ = t.file.Truncate(info.Size())
		_, _ = t.file.WriteAt([]byte(traceEnd), end)
	}
	return err
}
