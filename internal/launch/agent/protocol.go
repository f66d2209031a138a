package agent

import (
	"crypto/sha256"
	"encoding/gob"
	"io/fs"
	"time"
)

// Protocol numbers the messages below. A launcher only uses an agent with its own number, so raise it with any
// change to them.
const Protocol = 4

// Greeting is the line with which an agent begins. What comes before it is a login script's chatter.
const Greeting = "tutti-agent"

// OutputWindow is how many Output messages may be unprinted. A slow reader holds the rest up at the agent, where they
// are not in the way of other messages.
const OutputWindow = 64

// The messages, in the order of a job's life:
//
//	agent       launcher
//	Hello    ->
//	         <- Setup
//	Want     ->             with a Bundle
//	         <- Chunk...
//	Ready    ->
//	         <- Endpoint    to all hosts but the first
//	Reached  ->
//	         <- Start
//	Output, Exit, Stopped, InputAck -> <- Printed, Signal, Input, Window
//	Done     ->
//
// The agent may send a Failure in place of any of its own.
type (
	// Hello names the agent's platform, as in "linux/amd64".
	Hello struct{ Platform string }

	// Setup says what is to run, and where.
	Setup struct {
		Program string
		Python  string        // the interpreter that serves the Store
		Path    string        // folders to search for programs before the host's own
		Dir     string        // empty for the agent's own
		Env     []string      // NAME=VALUE sets a variable, and NAME removes one
		Bundle  *Bundle       // what to copy, if anything
		Timeout time.Duration // how long the launcher may be silent; 0 is forever
		Meeting Meeting
		Servers Servers
		Elastic bool
	}

	// Want lists the files that the host lacks, by their index in Bundle.All.
	Want struct{ Files []int }

	// Chunk is a piece of the next wanted file. An empty one ends the file.
	Chunk struct{ Data []byte }

	// Ready says that the ranks can start. The first host, any with servers, and all of an elastic job add where they are found.
	Ready struct {
		Program     string // where it was found
		Host        string // its own name
		Endpoint    Endpoint
		ServerPorts []int
	}

	// Endpoint describes the ports that the first host has set aside.
	Endpoint struct {
		Addresses        []string // the best first, and loopback last
		Port, MasterPort int
		Proof            string // what Port answers, until Start
	}

	// Reached is the address of an Endpoint that works from this host.
	Reached struct{ Address string }

	// Start starts the host's ranks.
	Start struct {
		Args  []string
		Ranks []Rank
		Later bool // they wait for their Spawn
		Bind  bool
		Store *Store        // on the first host of a job in Python
		Grace time.Duration // from a signal to the agent itself until it kills the ranks
	}

	// Output is something that a rank wrote. An empty one ends a stream.
	Output struct {
		Rank, Restart int
		Stderr        bool
		Data          []byte
	}

	// Printed makes room for so many more Output messages.
	Printed struct{ Count int }

	// Exit says that a rank has ended. Its last Output may follow.
	Exit struct {
		Rank, Restart, Pid int
		Status             int    // as a shell gives it
		Signal             string // such as "SIGKILL", if one ended it
		Error              string // why it could not be started, in place of a Pid
	}

	// Stopped says that a signal has stopped a rank, or let it go on.
	Stopped struct {
		Rank    int
		Resumed bool
	}

	// Signal is sent on to each rank. It goes by name, since numbers differ between systems.
	Signal struct{ Name string }

	// Input is for the rank that reads it; an empty one is the end. The next is sent only after InputAck.
	Input struct{ Data []byte }

	// InputAck acknowledges an Input.
	InputAck struct{}

	// Window is the size of a terminal.
	Window struct{ Rows, Columns uint16 }

	// Done says that nothing of the job is left on the host, and that all output has been sent.
	Done struct {
		Killed []int // ranks that had processes left when their grace ended
	}

	// Failure says why the ranks cannot run, and with which status the launcher should exit.
	Failure struct {
		Text   string
		Status int
	}

	ping struct{}
)

func (f Failure) Error() string { return f.Text }

// Meeting says which ranks will come to a host's rendezvous.
type Meeting uint8

const (
	Elsewhere Meeting = iota // another host holds it
	OneHost
	ManyHosts
)

// Rank is one process to start.
type Rank struct {
	Rank    int
	Restart int // how many it has had before, in an elastic job
	Env     []string
	Stdin   Stdin
	Window  Window // for Terminal
}

// Stdin says what a rank reads.
type Stdin uint8

const (
	Nothing   Stdin = iota
	Inherited       // the agent's descriptor 3
	Forwarded       // Input messages
	Terminal        // Input messages, through a terminal of its own, which also takes its output
)

// Bundle lists what the launcher ships.
type Bundle struct {
	Folder  string // names the host's stand-in for the launcher's directory
	Files   []File // paths are relative to that directory; a folder comes before its contents
	Program *File  // its path is the launcher's absolute one; nil if it is among Files, or the host's own
}

// All returns the files, and then the program.
func (b *Bundle) All() []File {
	if b.Program == nil {
		return b.Files
	}
	return append(b.Files[:len(b.Files):len(b.Files)], *b.Program)
}

// File is a file or a folder of a Bundle.
type File struct {
	Path string
	Mode fs.FileMode
	Size int64
	Sum  [sha256.Size]byte
}

func init() {
	for _, message := range []any{
		Hello{}, Setup{}, Want{}, Chunk{}, Ready{}, Endpoint{}, Reached{}, Start{}, Output{}, Exit{}, Stopped{},
		Printed{}, Signal{}, Input{}, InputAck{}, Window{}, Done{}, Failure{}, ping{},
	} {
		gob.Register(message)
	}
}
