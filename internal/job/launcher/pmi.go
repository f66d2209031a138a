package launcher

import (
	"bufio"
	"fmt"
	"io"
	"os"
	"strings"

	"golang.org/x/sys/unix"
)

const maxPMILine = 4 << 10

// broadcastPMI speaks version 1 of PMI on the socket that MPICH's launcher has left open as fd.
func broadcastPMI(fd, rank int, value string) (string, error) {
	if kind, err := unix.GetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_TYPE); err != nil || kind != unix.SOCK_STREAM {
		return "", fmt.Errorf("PMI_FD=%d is not an open socket; a program in between has closed it", fd)
	}
	duplicate, err := unix.FcntlInt(uintptr(fd), unix.F_DUPFD_CLOEXEC, 0)
	if err != nil {
		return "", err
	}
	socket := os.NewFile(uintptr(duplicate), "PMI_FD")
	defer socket.Close()
	return newPMI(socket).broadcast(rank, value)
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

func (p *pmi) broadcast(rank int, value string) (string, error) {
	p.ask("init pmi_version=1 pmi_subversion=1", "response_to_init")
	entry := fmt.Sprintf("kvsname=%s key=%s", p.ask("get_my_kvsname", "my_kvsname")["kvsname"], key)
	if rank == 0 {
		p.ask("put "+entry+" value="+value, "put_result")
	}
	p.ask("barrier_in", "barrier_out")
	value = p.ask("get "+entry, "get_result")["value"]
	p.ask("finalize", "finalize_ack")
	if p.err == nil && value == "" {
		p.err = fmt.Errorf("PMI has no value from rank 0")
	}
	return value, p.err
}

// ask sends a command, and returns the words of its answer. Errors quote neither, as they hold a secret.
func (p *pmi) ask(command, answer string) map[string]string {
	if p.err != nil {
		return nil
	}
	name, _, _ := strings.Cut(command, " ")
	if _, err := fmt.Fprintf(p.out, "cmd=%s\n", command); err != nil || !p.in.Scan() {
		p.err = fmt.Errorf("PMI gave no answer to %s; it serves only the first program of each rank", name)
		return nil
	}
	words := map[string]string{}
	for _, word := range strings.Fields(p.in.Text()) {
		name, value, _ := strings.Cut(word, "=")
		words[name] = value
	}
	if words["cmd"] != answer || words["rc"] != "" && words["rc"] != "0" {
		p.err = fmt.Errorf("PMI refused %s (rc=%.10s)", name, words["rc"])
	}
	return words
}
