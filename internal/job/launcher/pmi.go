package launcher

import (
	"bufio"
	"errors"
	"fmt"
	"io"
	"os"
	"strings"

	"golang.org/x/sys/unix"
)

const maxPMILine = 4 << 10

// broadcastPMI speaks version 1 of PMI on the socket that MPICH's launcher has left open as fd.
func broadcastPMI(fd, rank int, names bool, value string) (string, error) {
	if kind, err := unix.GetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_TYPE); err != nil || kind != unix.SOCK_STREAM {
		return "", fmt.Errorf("PMI_FD=%d is not an open socket; a program in between has closed it", fd)
	}
	duplicate, err := unix.FcntlInt(uintptr(fd), unix.F_DUPFD_CLOEXEC, 0)
	if err != nil {
		return "", err
	}
	socket := os.NewFile(uintptr(duplicate), "PMI_FD")
	defer socket.Close()
	return newPMI(socket).broadcast(rank, names, value)
}

// A pmi is a conversation in lines of NAME=VALUE words. After an error it does nothing.
type pmi struct {
	out io.Writer
	in  *bufio.Scanner
	err error
}

func newPMI(conn io.ReadWriter) *pmi {
	p := &pmi{out: conn, in: bufio.NewScanner(conn)}
	p.in.Buffer(nil, maxPMILine)
	return p
}

// broadcast tries the name service if names is set. The key-value store passes nothing on before a barrier.
func (p *pmi) broadcast(rank int, names bool, value string) (string, error) {
	p.ask("init pmi_version=1 pmi_subversion=1", "response_to_init")
	job := p.ask("get_my_kvsname", "my_kvsname")["kvsname"]
	if service := key + "-" + job; names && p.servesNames(fmt.Sprint(service, "-", rank)) {
		value = p.throughName(service, rank, value)
	} else {
		value = p.throughStore(job, rank, value)
	}
	p.ask("finalize", "finalize_ack")
	if p.err == nil && value == "" {
		p.err = errors.New("PMI has no value from rank 0")
	}
	return value, p.err
}

// servesNames tries the name service out, which gives all ranks the same answer.
func (p *pmi) servesNames(service string) bool {
	if _, ok := p.try("publish_name service="+service+" port=trial", "publish_result"); !ok {
		return false
	}
	works := p.lookUp(service) == "trial"
	p.try("unpublish_name service="+service, "unpublish_result")
	return works
}

func (p *pmi) lookUp(service string) string {
	words, _ := p.try("lookup_name service="+service, "lookup_result")
	return words["port"]
}

func (p *pmi) throughName(service string, rank int, value string) string {
	if rank == 0 {
		p.ask("publish_name service="+service+" port="+value, "publish_result")
	}
	poll(func() bool { value = p.lookUp(service); return value != "" || p.err != nil })
	return value
}

func (p *pmi) throughStore(job string, rank int, value string) string {
	entry := fmt.Sprintf("kvsname=%s key=%s", job, key)
	if rank == 0 {
		p.ask("put "+entry+" value="+value, "put_result")
	}
	exchange.inBarrier.Store(true)
	p.ask("barrier_in", "barrier_out")
	return p.ask("get "+entry, "get_result")["value"]
}

// ask is try for a command that must succeed.
func (p *pmi) ask(command, answer string) map[string]string {
	words, ok := p.try(command, answer)
	if name, _, _ := strings.Cut(command, " "); !ok && p.err == nil {
		p.err = fmt.Errorf("PMI refused %s (rc=%.10s)", name, words["rc"])
	}
	return words
}

// try sends a command, and returns the words of its answer and whether they tell of success. Errors quote neither,
// as they hold a secret.
func (p *pmi) try(command, answer string) (words map[string]string, ok bool) {
	if p.err != nil {
		return nil, false
	}
	name, _, _ := strings.Cut(command, " ")
	if _, err := fmt.Fprintf(p.out, "cmd=%s\n", command); err != nil || !p.in.Scan() {
		p.err = fmt.Errorf("PMI gave no answer to %s; it serves only the first program of each rank", name)
		return nil, false
	}
	words = map[string]string{}
	for _, word := range strings.Fields(p.in.Text()) {
		name, value, _ := strings.Cut(word, "=")
		words[name] = value
	}
	return words, words["cmd"] == answer && (words["rc"] == "" || words["rc"] == "0")
}
